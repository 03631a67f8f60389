"""Cobaya likelihoods."""
