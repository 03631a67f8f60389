"""Errors, files, batches, configuration and compilation."""
