# The run that the manual shows, in about 35 core-minutes: heft sbi simulate yaml/sbi/coarse_boxes.yaml -o mocks
solver: {box: 250, particles: 96, z: 0.5}
bispectrum: {kmax: 0.5, dk: 0.04}

training: {simulations: 500, hods: 10}

tests:
  test0:  # the training set's own model
    simulations: 30
    hods: 6
    params: &fiducial  # Quijote's cosmology, and the lightest galaxies that are resolved
      omegam: 0.3175
      omegab: 0.049
      h: 0.6711
      ns: 0.9624
      sigma8: 0.834
      logMmin: [13.7, 13.8]
      sigma_logM: [0.25, 0.5]
      logM0: [13.4, 13.9]
      logM1: [13.8, 14.4]
      alpha: [0.6, 1.1]
  test1:  # another halo finder, and the five-parameter HOD
    simulations: 30
    hods: 6
    finder: friends
    hod: simple
    params: *fiducial
