"""Markov chain algorithms."""
