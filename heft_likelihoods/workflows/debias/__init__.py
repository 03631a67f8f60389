"""`heft debias`."""
