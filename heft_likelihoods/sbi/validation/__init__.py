"""Validation of trained flows."""
