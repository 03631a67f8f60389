"""The implementation of the `heft` commands."""
