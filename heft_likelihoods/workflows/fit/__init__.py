"""`heft fit`."""
