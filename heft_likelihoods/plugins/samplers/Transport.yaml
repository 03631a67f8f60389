# Metropolis-Hastings through an adaptive transport map, started from the best fit.

# Total number of chains, divided among the MPI ranks.
chains: 16
# Threads per rank. By default, the CPUs per rank within the CPU affinity, OMP_NUM_THREADS or the batch job's limit.
threads:
# Stop when every parameter has this many effective samples, and a split R-hat below Rhat_stop.
effective_samples: 400
Rhat_stop: 1.02
# Maximum number of draws per chain. A draw is stored every ten steps.
max_samples: 20000
seed:
