"""Writing a `Dataset` as a SACC file."""

import gzip
import warnings
from collections.abc import Collection
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.core.matrices import Matrix, convert_to_dense, find_independent_groups, iterate_blocks
from heft_likelihoods.data.dataset import Dataset, RedshiftPrior
from heft_likelihoods.data.dataset_builder import MAX_ELL
from heft_likelihoods.data.redshift_priors import get_sample_rows
from heft_likelihoods.data.sacc.kinds import KIND_BY_QUANTITY
from heft_likelihoods.data.sacc.priors import convert_priors_to_sacc
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES


def write_sacc(dataset: Dataset, path: str | Path, placeholder_tracers: Collection[str] = ()) -> None:
    """Write `dataset` with its windows, covariance and n(z) priors, and declare `placeholder_tracers` without data."""
    file = convert_to_sacc(dataset)
    for name in placeholder_tracers:
        file.add_tracer("Misc", name)
    save_sacc(file, Path(path))


def save_sacc(file: Any, path: Path) -> None:
    """Write a `sacc.Sacc` as FITS, or as HDF5 if `path` ends in .hdf5. A further .gz selects gzip compression."""
    for name in file.tracers:
        if not (name.isascii() and name.isprintable()):
            raise InputError(f"{path}: SACC supports only ASCII names. Rename the tracer {name!r}.")
    save_file = file.save_hdf5 if get_container_format(path.name).startswith("hdf5") else file.save_fits
    try:
        with write_atomically(path) as temporary_path, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="astropy")  # about SACC's long header keys
            save_file(str(temporary_path))
            if path.suffix == ".gz":
                temporary_path.write_bytes(gzip.compress(temporary_path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path}: can't be written: {error.strerror or error}.") from None


def get_container_format(file_name: str) -> str:
    """Return the format that `save_sacc` chooses for a file name: fits or hdf5, with or without .gz."""
    stem = file_name.removesuffix(".gz")
    return ("hdf5" if stem.endswith(".hdf5") else "fits") + file_name.removeprefix(stem)


def convert_to_sacc(dataset: Dataset) -> Any:
    """Return `dataset` as a `sacc.Sacc`."""
    import sacc

    file = sacc.Sacc()
    file.metadata["written_by"] = f"heft_likelihoods {version('heft_likelihoods')}"
    file.metadata["made_from"] = dataset.source.encode("ascii", "backslashreplace").decode()
    quantities = {"custom": "generic"} | {kind: quantity for quantity, kind in KIND_BY_QUANTITY.items()}
    for name, tracer in dataset.tracers.items():
        if tracer.z is None:
            ell, beam = tracer.beam or (np.array([0, MAX_ELL]), np.ones(2))
            file.add_tracer("Map", name, 0, ell, beam, quantity=quantities[tracer.kind])
        else:
            # A run's `cov` and `realisations` files follow the row order of its input n(z).
            order = np.argsort(get_sample_rows({name: tracer}, dataset.source))
            file.add_tracer("NZ", name, tracer.z[order], np.asarray(tracer.nz)[order], quantity=quantities[tracer.kind])
    for spectrum, rows in zip(dataset.spectra, dataset.slices, strict=True):
        spins = "".join("e" if dataset.tracers[name].kind == "shear" else "0" for name in spectrum.tracers)
        is_unbinned = spectrum.has_sparse_window and np.allclose(spectrum.weights, 1, rtol=1e-14, atol=0)
        window = None if is_unbinned else sacc.BandpowerWindow(spectrum.window_ell, convert_to_dense(spectrum.window).T)
        file.add_ell_cl(f"cl_{spins}", *spectrum.tracers, spectrum.ell, dataset.values[rows], window=window)
    file.add_covariance(_convert_covariance(dataset.covariance))
    for uncertainty in convert_priors_to_sacc([_restore_row_order(prior, dataset) for prior in dataset.priors]):
        file.add_tracer_uncertainty_object(uncertainty)
    return file


def _restore_row_order(prior: RedshiftPrior, dataset: Dataset) -> RedshiftPrior:
    """Return a prior on n(z) bin amplitudes in the row order of the input n(z); any other prior unchanged."""
    if prior.quantity != BIN_AMPLITUDES.name:
        return prior
    order = np.argsort(get_sample_rows({name: dataset.tracers[name] for name in prior.tracers}, dataset.source))
    return replace(prior, mean=prior.mean[order], root=prior.root[order])


def _convert_covariance(covariance: Matrix) -> NDArray | list[NDArray]:
    """Return `covariance` as `Sacc.add_covariance` takes it: a sparse one as variances or as consecutive blocks."""
    if isinstance(covariance, np.ndarray):
        return covariance
    groups = find_independent_groups(covariance)
    if len(groups) == covariance.shape[0]:
        return covariance.diagonal()
    last_indices = np.zeros(covariance.shape[0], dtype=int)
    last_indices[[group[0] for group in groups]] = [group[-1] for group in groups]
    indices = np.arange(len(last_indices))
    ends = indices[np.maximum.accumulate(last_indices) == indices] + 1  # no group continues beyond these
    return [block for _, block in iterate_blocks(covariance, np.split(indices, ends[:-1]))]
