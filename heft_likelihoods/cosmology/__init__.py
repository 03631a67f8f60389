"""Cosmological parameters, the background, and the power spectra that every theory computes."""
