# One sample of luminous red galaxies and CMB lensing, as a noiseless mock that the likelihood generates.
theory:
  heft_likelihoods.HEFT:
likelihood:
  heft_likelihoods.AngularSpectra:
    data:
      survey:
        f_sky: 0.35
        bands: {min: 80, max: 800, count: 12, spacing: linear}
        tracers:
          lrg: {kind: galaxies, nz: {gaussian: {mean: 0.63, sigma: 0.08}}, per_deg2: 311}
          kappa: {kind: cmb_lensing, noise: 5.0e-8}
    # The true parameters of the mock.
    fiducial: {omegam: 0.31, sigma8: 0.81, b1_lrg: 1.0, b2_lrg: 0.3, bs_lrg: 0.0, smag_lrg: 1.0}
params:
  omegam: {prior: {min: 0.24, max: 0.39}, ref: [0.31, 0.005], proposal: 0.005, latex: \Omega_m}
  sigma8: {prior: {min: 0.65, max: 0.97}, ref: [0.81, 0.005], proposal: 0.005, latex: \sigma_8}
  H0: 67.4
  ombh2: 0.0224
  ns: 0.965
  b1_lrg: {prior: {min: 0, max: 3}, ref: [1.0, 0.01]}
  b2_lrg: {prior: {dist: norm, loc: 0.3, scale: 0.5}, ref: [0.3, 0.05]}
  smag_lrg: {prior: {dist: norm, loc: 1.0, scale: 0.1}, ref: [1.0, 0.05]}
  S8: {latex: S_8}
sampler:
  mcmc:
    Rminus1_stop: 0.02
output: chains/quickstart
