"""Mock galaxy catalogues and their summaries."""
