"""Opens and evaluates the runs in yaml/. Shared by the regression test and the script that records its values."""

import re
from pathlib import Path

import numpy as np
from cobaya.yaml import yaml_load_file

from heft_likelihoods import InputError

ROOT = Path(__file__).parents[1]
RECORD_DIRECTORY = ROOT / "tests" / "fixtures" / "example_runs"
EXAMPLE_NAMES = [
    path.stem for path in sorted((ROOT / "yaml").glob("*.yaml")) if re.search("^likelihood:", path.read_text(), re.M)
]


def create_packages_directory(directory, shared_data):
    """Link the public data into `directory` with the layout that cobaya-install writes."""
    (directory / "data/bao_data").mkdir(parents=True)
    (directory / "data/bao_data/version.dat").write_text("99")
    for name in "desi_lrg_planck", "desy1_shear", "bao_data/desi_bao_dr2":
        (directory / "data" / name).symlink_to(shared_data / name)
    return directory


def read_example(name, packages_directory):
    """Return the run yaml/`name`.yaml. Its relative paths start from a working directory that contains yaml/."""
    return yaml_load_file(f"yaml/{name}.yaml") | {"packages_path": str(packages_directory)}


def evaluate_points(likelihood, names, points):
    """Return `loglike`, `prediction` and, for a differentiable run, `gradient`, with one row per row of `points`."""
    params_by_point = [dict(zip(names, map(float, point), strict=True)) for point in points]
    values = {
        "loglike": np.array([likelihood.loglike(params) for params in params_by_point]),
        "prediction": np.array([likelihood.predict(params) for params in params_by_point]),
    }
    try:
        gradients = [likelihood.value_and_grad(params)[1] for params in params_by_point]
    except InputError:  # Boltzmann and Cobaya's own likelihoods are not differentiable
        return values
    return values | {"gradient": np.array([[gradient[name] for name in names] for gradient in gradients])}
