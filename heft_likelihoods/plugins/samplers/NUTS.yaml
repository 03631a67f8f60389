# The No-U-Turn sampler, started from the best fit and its Fisher matrix.

# Total number of chains, divided among the MPI ranks.
chains: 4
# Transitions of each chain that adapt the step size and the mass matrix. They are not stored.
warmup: 100
# Stop when every parameter has this many effective samples, and a split R-hat below Rhat_stop.
effective_samples: 400
Rhat_stop: 1.02
# Maximum number of draws per chain.
max_samples: 20000
target_acceptance: 0.85
# A trajectory has at most 2**max_doublings steps.
max_doublings: 10
seed:
