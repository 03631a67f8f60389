# DESI luminous red galaxies x Planck PR3 lensing, with the scale cuts of Sailer et al. 2024.
# Every option of AngularSpectra applies.

spectra:
  - {tracers: [lrg1, lrg1], ell: [79, 600]}
  - {tracers: [lrg1, kappa], ell: [20, 600]}
  - {tracers: [lrg2, lrg2], ell: [79, 600]}
  - {tracers: [lrg2, kappa], ell: [20, 600]}
  - {tracers: [lrg3, lrg3], ell: [79, 600]}
  - {tracers: [lrg3, kappa], ell: [20, 600]}
  - {tracers: [lrg4, lrg4], ell: [79, 600]}
  - {tracers: [lrg4, kappa], ell: [20, 600]}
