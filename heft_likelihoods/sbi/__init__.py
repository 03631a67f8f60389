"""Simulation-based inference from the galaxy bispectrum (SimBIG)."""
