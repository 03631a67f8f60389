"""Text and .npy tables, read by their headers."""
