"""Two-point statistics: linear maps from angular spectra to data points."""
