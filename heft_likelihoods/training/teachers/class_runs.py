"""Linear spectra from CLASS, in cached batches."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from heft_likelihoods.core.batch import Batch, Item, Result, run_batch
from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.cosmology.background import MASSLESS_SPECIES_COUNT, MAX_REDSHIFT, NEUTRINO_TEMPERATURE
from heft_likelihoods.cosmology.parameters import Cosmology

CLASS_REDSHIFTS = np.append(np.geomspace(1, 4, 30), np.geomspace(4, 1 + MAX_REDSHIFT, 31)[1:]) - 1
"""The redshifts of the stored spectra: the 30 of Bartlett et al. 2025 up to z = 3, then 30 more."""

_BBN_MAX_OMBH2 = 0.0328  # the end of CLASS's table of YHe, which is extrapolated linearly in ln ombh2


def build_class_parameters(cosmology: Cosmology) -> dict[str, float]:
    """Convert `cosmology` to CLASS's input parameters."""
    neutrinos = {
        "N_ur": MASSLESS_SPECIES_COUNT,
        "N_ncdm": 1,
        "deg_ncdm": 3,
        "m_ncdm": float(cosmology.mnu) / 3,
        "T_ncdm": NEUTRINO_TEMPERATURE,
    }
    parameters = {
        "H0": float(cosmology.H0),
        "omega_b": float(cosmology.ombh2),
        "omega_cdm": float(cosmology.omch2),
        "A_s": float(cosmology.As),
        "n_s": float(cosmology.ns),
        "Omega_Lambda": 0,
        "w0_fld": float(cosmology.w),
        "wa_fld": float(cosmology.wa),
        **(neutrinos if cosmology.mnu > 0 else {"N_ur": 3.044}),
    }
    if cosmology.ombh2 > _BBN_MAX_OMBH2:
        parameters["YHe"] = 0.24885 + 0.0094 * np.log(float(cosmology.ombh2) / _BBN_MAX_OMBH2)
    return parameters


def run_class(params: Item) -> Result:
    """Run CLASS. Return `k` (h/Mpc), `linear_m` and `linear_cb` (`CLASS_REDSHIFTS`, k), `sigma8` and `rdrag` (Mpc)."""
    cosmology = Cosmology(**params)
    solver = import_optional("classy", "train").Class()
    # The synchronous gauge matches CAMB. CLASS's default, the comoving gauge, is unavailable at last scattering.
    output_settings = {
        "output": "mPk",
        "P_k_max_1/Mpc": 10,
        "z_max_pk": MAX_REDSHIFT,
        "matter_source_in_current_gauge": "yes",
    }
    solver.set(build_class_parameters(cosmology) | output_settings)
    solver.compute()
    k = solver.get_pk_and_k_and_z(nonlinear=False)[1][1:-1]
    spectra = {
        name: solver.get_pk_all(k, CLASS_REDSHIFTS, cdmbar=is_cb, pk_output="linear") * cosmology.h**3
        for name, is_cb in [("linear_m", False), ("linear_cb", True)]
    }
    return {"k": k / cosmology.h, **spectra, "sigma8": np.array(solver.sigma8()), "rdrag": np.array(solver.rs_drag())}


def run_class_batch(points: Sequence[Item], cache: str | Path | None = None, executor: Executor | None = None) -> Batch:
    """Apply `run_class` to each of `points`, reading and writing the results in the directory `cache`."""
    import_optional("classy", "train")
    return run_batch(run_class, points, "class", cache, executor)
