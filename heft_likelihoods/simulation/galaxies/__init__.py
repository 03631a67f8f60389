"""Halos, halo occupation and survey footprints."""
