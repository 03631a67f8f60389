"""The projection of tracers on the sky, with or without Limber's approximation."""
