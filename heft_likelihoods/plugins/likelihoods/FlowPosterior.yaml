# A likelihood from trained flows: their posterior, divided by their training prior.

# The file that `heft sbi train` writes.
flows:
# The measured summaries, such as the file that `heft bispectrum` writes.
observation:
# The zero-based row index, if the file contains several observations.
row:

stop_at_error: true
speed: 5000
