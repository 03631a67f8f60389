# The experiment of ska2.yaml, with local non-Gaussianity and p = 0.5, so that b - p keeps its sign.
theory:
  heft_likelihoods.Halofit: {nonlinear: false}
likelihood:
  heft_likelihoods.AngularSpectra:
    data:
      survey:
        f_sky: 0.7
        bands: {edges: [2, 4, 7, 11, 16, 23, 32, 44, 60, 80, 105, 135, 170, 210, 255, 301]}
        tracers:
          g:
            kind: galaxies
            nz: {smail: {z0: 0.184366, alpha: 1, power: 1.736}}
            per_deg2: 32458
            bins: {count: 15, min: 0.001, max: 1.04, smoothing: 0.005}
    tracers: {
      g0: &linear {bias: linear, bz: yaml/ska2_bias.txt},
      g1: *linear, g2: *linear, g3: *linear, g4: *linear, g5: *linear, g6: *linear, g7: *linear,
      g8: *linear, g9: *linear, g10: *linear, g11: *linear, g12: *linear, g13: *linear, g14: *linear}
    every_spectrum: true
    extrapolate: true
    mock: exact
    projection: debiased
    # The true parameters of the mock. Without a `correction`, alpha is also evaluated at this point.
    fiducial: {H0: 67, ombh2: 0.022445, omch2: 0.1206, As: 2.12605e-9, ns: 0.96}
params: {
  H0: {prior: {min: 40, max: 100}, ref: [67, 0.1], latex: H_0},
  ombh2: {prior: {min: 0.005, max: 0.05}, ref: [0.022445, 1.0e-4], latex: \Omega_b h^2},
  omch2: {prior: {min: 0.05, max: 0.3}, ref: [0.1206, 5.0e-4], latex: \Omega_c h^2},
  As: {prior: {min: 5.0e-10, max: 5.0e-9}, ref: [2.12605e-9, 1.0e-11], latex: A_s},
  ns: {prior: {min: 0.6, max: 1.3}, ref: [0.96, 0.002], latex: n_s},
  mnu: 0.06,
  fNL: {prior: {min: -500, max: 500}, ref: [0, 1], latex: 'f_\mathrm{NL}'},
  # The bias, the magnification slope and the shot noise are fixed.
  b_g0: 1, b_g1: 1, b_g2: 1, b_g3: 1, b_g4: 1, b_g5: 1, b_g6: 1, b_g7: 1,
  b_g8: 1, b_g9: 1, b_g10: 1, b_g11: 1, b_g12: 1, b_g13: 1, b_g14: 1,
  smag_g0: 0, smag_g1: 0, smag_g2: 0, smag_g3: 0, smag_g4: 0, smag_g5: 0, smag_g6: 0, smag_g7: 0,
  smag_g8: 0, smag_g9: 0, smag_g10: 0, smag_g11: 0, smag_g12: 0, smag_g13: 0, smag_g14: 0,
  sn_g0: 0, sn_g1: 0, sn_g2: 0, sn_g3: 0, sn_g4: 0, sn_g5: 0, sn_g6: 0, sn_g7: 0,
  sn_g8: 0, sn_g9: 0, sn_g10: 0, sn_g11: 0, sn_g12: 0, sn_g13: 0, sn_g14: 0,
  p_g0: 0.5, p_g1: 0.5, p_g2: 0.5, p_g3: 0.5, p_g4: 0.5, p_g5: 0.5, p_g6: 0.5, p_g7: 0.5,
  p_g8: 0.5, p_g9: 0.5, p_g10: 0.5, p_g11: 0.5, p_g12: 0.5, p_g13: 0.5, p_g14: 0.5}
sampler:
  heft_likelihoods.NUTS:
output: chains/ska2_fnl_p
