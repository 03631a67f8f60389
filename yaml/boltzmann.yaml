# DESI luminous red galaxies x Planck lensing on CAMB's linear spectra, with the acoustic scale sampled.
# An added CMB likelihood shares the CAMB call. Needs the `train` extra. Download the data files once with
#   cobaya-install yaml/boltzmann.yaml -p PACKAGES
theory:
  camb:
    extra_args: {num_massive_neutrinos: 3}
  heft_likelihoods.Boltzmann:
likelihood:
  heft_likelihoods.DESILRGxPlanck:
    projection: limber
params:
  logA: {prior: {min: 2.4, max: 3.43}, ref: [2.95, 0.03], proposal: 0.02, drop: true, latex: '\ln(10^{10} A_s)'}
  As: {value: 'lambda logA: 1e-10 * np.exp(logA)', derived: false}
  omch2: {prior: {min: 0.095, max: 0.16}, ref: [0.118, 0.002], proposal: 0.002, latex: \Omega_c h^2}
  cosmomc_theta: {prior: {dist: norm, loc: 0.0104092, scale: 3.1e-6}, latex: '\theta_\mathrm{MC}'}
  ombh2: 0.02236
  ns: 0.9649
  mnu: 0.06
  H0: {latex: H_0}
  omegam: {latex: \Omega_m}
  sigma8: {latex: \sigma_8}
  S8: {latex: S_8}
sampler:
  mcmc:
    Rminus1_stop: 0.02
    oversample_power: 0.6
output: chains/boltzmann
