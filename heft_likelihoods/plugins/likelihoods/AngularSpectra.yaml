# A Gaussian likelihood for angular spectra of galaxies, shear and CMB lensing.

# A SACC file, plain tables, or {survey: ...} for a mock.
data:
# Per tracer: kind, bias (heft | linear), kmax, bz, beam, nside, normalise_windows, and terms, a list of import paths
# (module.Class) of additional TracerTerm classes. null removes a tracer.
tracers:
# A list of {tracers: [a, b], ell: [min, max], transfer: FILE, normalise_windows: BOOL, check_window_ell: BOOL}.
# By default, all but kappa x kappa and cross-spectra of two galaxy samples.
spectra:
# true selects all spectra in the data, instead of a list.
every_spectrum: false
# counterterm (if empty) | amod | none
baryons:
# A list of import paths (module.Class) of PowerModifier classes.
power_modifiers:
# nla | none
alignments: nla
# auto | limber | exact | debiased
projection: auto
# Redshift-space distortions, which Limber's approximation omits.
rsd: true
# For debiased: the code that gives exact spectra (exact | camb), and the file that `heft debias` writes.
reference: exact
correction:
# The projection of a survey's mock data (limber | exact | camb). By default, it follows `projection`.
mock:
# true keeps band powers that depend on k > kmax.
extrapolate: false
# true accepts data that the model cannot fit: an amplitude or a best-fit chi2 far from the expected one.
allow_poor_fit: false
# The number of mocks, if the covariance was estimated from them.
n_mocks:
# Parameter values, the file that `heft fit` writes, or auto.
fiducial:
# Gaussian priors that are marginalised analytically.
marginalise:

stop_at_error: true
speed: 2000
