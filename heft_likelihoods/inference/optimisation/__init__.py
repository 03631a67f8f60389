"""Best fits, their errors and their goodness of fit."""
