"""Fits of networks and polynomials to spectra."""
