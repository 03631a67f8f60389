"""The Gaussian likelihood of two-point data: options, scale cuts and marginalisation."""
