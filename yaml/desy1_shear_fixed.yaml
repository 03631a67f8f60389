# DES-Y1 cosmic shear as in Ruiz-Zapatero et al. 2023: all band powers, no alignments or baryons.
# The four n(z) are fixed.
theory:
  heft_likelihoods.Halofit:
likelihood:
  heft_likelihoods.DESY1Shear:
    projection: limber
    extrapolate: true
    marginalise: {dz_src0: null, dz_src1: null, dz_src2: null, dz_src3: null}
params: !defaults desy1_shear_params
sampler:
  mcmc:
    Rminus1_stop: 0.02
output: chains/desy1_shear_fixed
