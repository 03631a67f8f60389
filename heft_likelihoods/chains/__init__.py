"""Reading, summarising and plotting chains."""
