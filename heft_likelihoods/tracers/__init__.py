"""The terms of each tracer: radial kernels, 3D fields and nuisance parameters."""
