# DESI luminous red galaxies x Planck lensing, with the baseline of Sailer et al. 2024 (arXiv:2407.04607).
# The likelihood defines the scale cuts and the priors of the 28 nuisances. Download its files once with
#   cobaya-install yaml/desi_lrg_planck.yaml -p PACKAGES
theory:
  heft_likelihoods.HEFT:
likelihood:
  heft_likelihoods.DESILRGxPlanck:
    projection: auto  # selects Limber's approximation, whose error is negligible here
params:
  logA: {prior: {min: 2.4, max: 3.43}, ref: [2.95, 0.03], drop: true, latex: '\ln(10^{10} A_s)'}
  As: {value: 'lambda logA: 1e-10 * np.exp(logA)', derived: false}
  omch2: {prior: {min: 0.095, max: 0.16}, ref: [0.118, 0.002], latex: \Omega_c h^2}
  ombh2: 0.02236
  ns: 0.9649
  mnu: 0.06
  # The acoustic scale of the CMB fixes omegam h^3.
  H0: {value: 'lambda omch2, ombh2, mnu: 100 * 0.09633 / (omch2 + ombh2 + mnu / 93.14)', latex: H_0}
  omegam: {latex: \Omega_m}
  sigma8: {latex: \sigma_8}
  S8: {latex: S_8}
sampler:
  heft_likelihoods.Transport:
output: chains/desi_lrg_planck
