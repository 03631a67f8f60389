"""Posteriors, fits and samplers."""
