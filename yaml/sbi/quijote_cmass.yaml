# The SimBIG forward model (Hahn et al. 2023), for local copies of Quijote's halos and BOSS's masks. Edit the paths.
training:
  rockstar: quijote/latin_hypercube_HR/{}/out_3_pid.list
  table: quijote/latin_hypercube_params.txt  # omegam omegab h ns sigma8
  hods: 10

survey:  # the part of CMASS South that a 1 Gpc/h box contains
  ra: [-25, 28]
  dec: [-6, 90]
  z: [0.45, 0.6]
  mask: boss/mask_DR12v5_CMASS_South.ply
  veto:
    - boss/allsky_bright_star_mask_pix.ply
    - boss/badfield_mask_postprocess_pixs8.ply
    - boss/badfield_mask_unphot_seeing_extinction_pixs8_dr12.ply
    - boss/bright_object_mask_rykoff_pix.ply
    - boss/centerpost_mask_dr12.ply
    - boss/collision_priority_mask_dr12.ply
  collisions: {angle: 62, share: 0.6}
  randoms: 4000000

# For the observed survey: heft bispectrum ... --box 1800 --kmax 0.5 --grid 360 --fkp-power 1e4 --column density=none
bispectrum: {box: 1800, kmax: 0.5, grid: 360}
