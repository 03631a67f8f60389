"""Survey descriptions for mock data."""
