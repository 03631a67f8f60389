"""The Kun simulations (Zhou et al. 2025, arXiv:2506.04671) as a `Suite`: a worked example of a conversion."""

import zipfile
from pathlib import Path

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.training.suite import Suite

_KUN_FIELDS = ("cb", "delta", "delta2", "s2", "nabla2", "delta3")


def read_kun(path: str | Path) -> Suite:
    """Read `kun_heft_83.npz` as a suite, which has no total matter field.

    Kun has one massive neutrino, so the suite includes Kun's linear spectra: the ratio to their 1-loop spectra also
    applies to three degenerate neutrinos. Its spectra are unweighted ⟨O_i O_j⟩, as `Suite` expects; only its
    convention for the bias weights differs.
    """
    try:
        with np.load(path) as archive:
            kun = {name: archive[name] for name in ("params", "z", "k", "pairs", "P", "k_lin", "P_lin_cb")}
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: not a complete file of the Kun simulations, such as kun_heft_83.npz.") from None
    omega_b, omega_cb, h, ns, amplitude, w, wa, mnu = kun["params"].T
    indices_by_pair = {frozenset(_KUN_FIELDS[i] for i in pair): index for index, pair in enumerate(kun["pairs"])}
    fields = FIELDS[1:]
    pair_indices = [indices_by_pair[frozenset(pair)] for pair in FieldPairs(fields).names]
    return Suite(
        params=np.column_stack([100 * h, omega_b * h**2, (omega_cb - omega_b) * h**2, amplitude / 1e9, ns, mnu, w, wa]),
        z=kun["z"],
        k=kun["k"],
        fields=fields,
        filter="Kun's own",
        spectra=kun["P"][:, :, pair_indices],
        k_linear=kun["k_lin"],
        linear_cb=kun["P_lin_cb"],
        source=Path(path).name,
    )
