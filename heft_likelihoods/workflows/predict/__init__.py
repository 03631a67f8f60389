"""`heft predict`."""
