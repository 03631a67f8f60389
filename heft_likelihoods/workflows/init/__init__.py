"""`heft init`."""
