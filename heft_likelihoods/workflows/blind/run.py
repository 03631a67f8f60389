"""Blinding the data of a run."""

from collections.abc import Mapping
from typing import Any

from cobaya.model import Model

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.sacc.reader import load_sacc
from heft_likelihoods.data.sacc.writer import convert_to_sacc
from heft_likelihoods.data.text_tables.files import get_file_signature
from heft_likelihoods.plugins.run import get_spectra_likelihood
from heft_likelihoods.workflows.blind.sacc_file import blind_sacc
from heft_likelihoods.workflows.blind.shift import compute_blinding_shift, draw_hidden_cosmology


def blind_run(
    model: Model, likelihood_name: str | None, widths: Mapping[str, float], passphrase: str
) -> tuple[Any, str]:
    """Blind a run's data relative to the point of `heft predict`: the fixed values and the centres of `ref`.

    Args:
        model: The run.
        likelihood_name: The likelihood to blind, if the run has several.
        widths: The maximum shift of each cosmological parameter.
        passphrase: The seed of the hidden cosmology and the source of the encryption key.

    Returns:
        The blinded `sacc.Sacc`, and a report that contains no measured value.
    """
    likelihood = get_spectra_likelihood(model, likelihood_name)
    data, spec, options = likelihood.read_data()[0], likelihood.likelihood_spec, likelihood.options
    if not isinstance(data, Dataset):
        raise InputError("This run mocks a survey, so it has no data to blind.")
    reference = likelihood.resolve_point()
    hidden_cosmology = draw_hidden_cosmology(reference.cosmology, spec.model, widths, passphrase)
    shift = compute_blinding_shift(spec, data, reference, hidden_cosmology)
    original_path = get_file_signature(options.data).path if isinstance(options.data, str) else None
    file = load_sacc(original_path, data.source) if original_path else convert_to_sacc(data)
    removed_items = blind_sacc(file, original_path, options.kinds if original_path else {}, shift, passphrase)

    report = f"Shifted {len(file.data)} data points."
    if removed_items:
        items = "; ".join(removed_items)
        report += f"\nRemoved from the output, since the run can't shift them: {items}. --undo restores them."
    return file, report
