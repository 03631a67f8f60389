# DESI LRG x Planck lensing with DESI DR2 BAO in w0waCDM, with no Boltzmann code: HEFT also provides the distances.
# The two DESI likelihoods are treated as independent. Download their files once with
#   cobaya-install yaml/desi_lrg_planck_bao_w0wa.yaml -p PACKAGES
theory:
  heft_likelihoods.HEFT:
likelihood:
  heft_likelihoods.DESILRGxPlanck:
  bao.desi_dr2:
params:
  logA: {prior: {min: 2.4, max: 3.43}, ref: [3.0, 0.02], proposal: 0.02, drop: true, latex: '\ln(10^{10} A_s)'}
  As: {value: 'lambda logA: 1e-10 * np.exp(logA)', derived: false}
  omch2: {prior: {min: 0.08, max: 0.16}, ref: [0.118, 0.001], proposal: 0.001, latex: \Omega_c h^2}
  # DESI's big-bang nucleosynthesis prior.
  ombh2: {prior: {dist: norm, loc: 0.02218, scale: 0.00055}, proposal: 0.0003, latex: \Omega_b h^2}
  H0: {prior: {min: 52, max: 82}, ref: [66, 0.3], proposal: 0.2, latex: H_0}
  # Points with w + wa > -0.3 are rejected and counted.
  w: {prior: {min: -1.5, max: 0}, ref: [-0.8, 0.02], proposal: 0.01, latex: w_0}
  wa: {prior: {min: -3, max: 0.5}, ref: [-0.5, 0.05], proposal: 0.04, latex: w_a}
  ns: 0.9649
  mnu: 0.06
  omegam: {latex: \Omega_m}
  S8: {latex: S_8}
sampler:
  mcmc:
    Rminus1_stop: 0.02
output: chains/desi_lrg_planck_bao_w0wa
