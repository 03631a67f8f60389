"""Normalising flows for the posterior."""
