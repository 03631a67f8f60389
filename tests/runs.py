"""Small runs that several test modules share."""

import copy

COSMOLOGY = {"H0": 67.0, "ombh2": 0.0224, "omch2": 0.12, "As": 2.1e-9, "ns": 0.96, "mnu": 0.06}
NO_ASTROPHYSICS = {"A_IA": 0.0, "eta_IA": 0.0, "bk2_matter": 0.0, "R_matter": 2.0}
LENS = {"kind": "galaxies", "nz": {"gaussian": {"mean": 0.6, "sigma": 0.08}}, "per_deg2": 300}
SOURCE = {"kind": "shear", "nz": {"gaussian": {"mean": 0.9, "sigma": 0.25}}, "per_arcmin2": 5, "sigma_e": 0.26}
KAPPA = {"kind": "cmb_lensing", "noise": 1e-7}


def build_uniform_param(low, high, ref):
    return {"prior": {"min": low, "max": high}, "ref": ref}


def build_normal_param(loc, scale):
    return {"prior": {"dist": "norm", "loc": loc, "scale": scale}}


def build_survey_run(survey_tracers, params=(), theory="HEFT", bands=(30, 500, 6), f_sky=0.2, **options):
    """Return a run on a noiseless mock of `survey_tracers`. `bands` is (min ell, max ell, band power count)."""
    survey = {
        "f_sky": f_sky,
        "bands": dict(zip(("min", "max", "count"), bands, strict=True)),
        "tracers": survey_tracers,
    }
    likelihood = {"data": {"survey": survey}, "projection": "limber", "extrapolate": True} | options
    return copy.deepcopy(
        {
            "theory": {f"heft_likelihoods.{theory}": None},
            "likelihood": {"heft_likelihoods.AngularSpectra": likelihood},
            "params": {name: value for name, value in (COSMOLOGY | dict(params)).items() if value is not None},
        }
    )


def build_desi_run(shared, params, **options):
    """Return a run on the DESI LRG × Planck data in the directory `shared`."""
    likelihood = {"path": str(shared / "desi_lrg_planck"), "projection": "limber"} | options
    return {
        "theory": {"heft_likelihoods.HEFT": None},
        "likelihood": {"heft_likelihoods.DESILRGxPlanck": likelihood},
        "params": params,
    }


def get_likelihood_term(run):
    """Return the `Likelihood` inside the object that `load_likelihood` returns."""
    return next(iter(run.model.likelihood.values())).term
