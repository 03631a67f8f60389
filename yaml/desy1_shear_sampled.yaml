# DES-Y1 cosmic shear as in Ruiz-Zapatero et al. 2023: all band powers, no alignments or baryons.
# The 160 bin amplitudes of the four n(z) are sampled, by NUTS.
theory:
  heft_likelihoods.Halofit:
likelihood:
  heft_likelihoods.DESY1Shear:
    projection: limber
    extrapolate: true
    marginalise:
      nz_src0: {published: diagonal, sample: true}
      nz_src1: {published: diagonal, sample: true}
      nz_src2: {published: diagonal, sample: true}
      nz_src3: {published: diagonal, sample: true}
params: !defaults desy1_shear_params
sampler:
  heft_likelihoods.NUTS:
output: chains/desy1_shear_sampled
