# A forecast for LSST-Y1 3x2pt: 5 lens bins with HEFT bias and 5 source bins, after the DESC science requirements
# (arXiv:1809.01669). Alignments, baryons, magnification and the quadratic biases are sampled by default.
theory:
  heft_likelihoods.HEFT:
likelihood:
  heft_likelihoods.AngularSpectra:
    data:
      survey:
        f_sky: 0.3
        bands: {min: 20, max: 3000, count: 20}
        tracers:
          lens:
            kind: galaxies
            nz: {smail: {z0: 0.26, alpha: 0.94}, zmax: 3.5}
            per_arcmin2: 18
            bins: {count: 5, min: 0.2, max: 1.2, spacing: linear, sigma_z: 0.03}
          src:
            kind: shear
            nz: {smail: {z0: 0.13, alpha: 0.78}, zmax: 3.5}
            per_arcmin2: 10
            sigma_e: 0.26
            bins: {count: 5, sigma_z: 0.05}
    projection: limber
    # The true parameters of the mock. An omitted parameter is at the centre of its ref.
    fiducial: {omegam: 0.315, sigma8: 0.81}
    marginalise:
      dz_lens0: &lens_shift {loc: 0, scale: 0.005}
      dz_lens1: *lens_shift
      dz_lens2: *lens_shift
      dz_lens3: *lens_shift
      dz_lens4: *lens_shift
      wz_lens0: &lens_width {loc: 1, scale: 0.02}
      wz_lens1: *lens_width
      wz_lens2: *lens_width
      wz_lens3: *lens_width
      wz_lens4: *lens_width
      dz_src0: &source_shift {loc: 0, scale: 0.004}
      dz_src1: *source_shift
      dz_src2: *source_shift
      dz_src3: *source_shift
      dz_src4: *source_shift
      m_src0: &calibration {loc: 0, scale: 0.013}
      m_src1: *calibration
      m_src2: *calibration
      m_src3: *calibration
      m_src4: *calibration
params:
  omegam: {prior: {min: 0.25, max: 0.38}, ref: [0.315, 0.002], latex: \Omega_m}
  sigma8: {prior: {min: 0.7, max: 0.95}, ref: [0.81, 0.002], latex: \sigma_8}
  H0: {prior: {min: 60, max: 75}, ref: [67.4, 0.2], latex: H_0}
  ns: {prior: {min: 0.93, max: 1.01}, ref: [0.965, 0.002], latex: n_s}
  ombh2: {prior: {dist: norm, loc: 0.0224, scale: 0.0005}, latex: \Omega_b h^2}
  b1_lens0: {prior: {min: -0.5, max: 2}, ref: [0.24, 0.01]}
  b1_lens1: {prior: {min: -0.5, max: 2}, ref: [0.36, 0.01]}
  b1_lens2: {prior: {min: -0.5, max: 2}, ref: [0.50, 0.01]}
  b1_lens3: {prior: {min: -0.5, max: 2}, ref: [0.65, 0.01]}
  b1_lens4: {prior: {min: -0.5, max: 2}, ref: [0.80, 0.01]}
  A_IA: {prior: {min: -5, max: 5}, ref: [0.5, 0.02]}
  bk2_matter: {prior: {min: -0.5, max: 2}, ref: [0.3, 0.01]}
  S8: {latex: S_8}
sampler:
  heft_likelihoods.Transport:
output: chains/lsst_y1_3x2pt
