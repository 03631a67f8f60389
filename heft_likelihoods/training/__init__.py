"""Emulator training: designs, CLASS and HMcode spectra, teachers and fits."""
