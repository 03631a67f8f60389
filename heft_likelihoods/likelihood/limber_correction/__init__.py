"""The correction that debiases Limber's approximation."""
