"""`heft blind`."""
