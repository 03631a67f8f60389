"""Planning a suite of simulations: their number, size and cosmologies."""
