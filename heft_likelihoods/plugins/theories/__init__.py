"""Cobaya theories."""
