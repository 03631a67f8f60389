# DES-Y1 cosmic shear as in Ruiz-Zapatero et al. 2023: all band powers, no alignments or baryons.
# The 160 bin amplitudes of the four n(z) are marginalised analytically.
theory:
  heft_likelihoods.Halofit:
likelihood:
  heft_likelihoods.DESY1Shear:
    projection: limber
    extrapolate: true
    fiducial: {omegam: 0.30, omegab: 0.05, h: 0.67, ns: 0.96, sigma8: 0.81}
    marginalise:
      nz_src0: {published: diagonal}
      nz_src1: {published: diagonal}
      nz_src2: {published: diagonal}
      nz_src3: {published: diagonal}
params: !defaults desy1_shear_params
sampler:
  mcmc:
    Rminus1_stop: 0.02
output: chains/desy1_shear_analytic
