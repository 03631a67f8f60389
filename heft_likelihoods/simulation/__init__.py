"""Particle-mesh simulations, and the variance-reduced basis spectra measured from them."""
