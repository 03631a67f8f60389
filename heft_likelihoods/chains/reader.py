"""The reader of Cobaya and MontePython chains, with the priors and the theory's parameter bounds of their runs."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.chains.chain_files import ChainFile, read_chain_files, read_cobaya_files
from heft_likelihoods.chains.comparison import Chain, Flag, GoodnessOfFit
from heft_likelihoods.chains.recorded_run import RecordedRun
from heft_likelihoods.chains.recorded_sampler import METROPOLIS_BURN_IN, RecordedSampler
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input

MONTEPYTHON_RECORD_NAME = "heft_run.yaml"
"""The file in which the exported likelihood records its run, in MontePython's output directory."""

_LEADING_COLUMNS = ["weight", "minuslogpost"]
_MIN_ROW_COUNT = 10
_COBAYA_FILE_SUFFIX = re.compile(r"\.(\d+\.txt|(updated|input)\.yaml)$")
_MONTEPYTHON_PARAMETER = re.compile(r"""\s*data\.parameters\[(['"])(.+?)\1\]\s*=\s*(\[.*\])""")
_MONTEPYTHON_SINGLE_EXPERIMENT = re.compile(r"^data\.experiments\s*=\s*\[[^,\]]*\]", re.MULTILINE)


class _MontePythonParameter(NamedTuple):
    """An entry of `data.parameters`. Its bounds are in units of `scale`; None or −1 means unbounded."""

    low: float | None
    high: float | None
    step_size: float
    scale: float
    role: str

    @property
    def bounds(self) -> tuple[float, float]:
        low = -np.inf if self.low is None or str(self.low) == "-1" else self.low * self.scale
        high = np.inf if self.high is None or str(self.high) == "-1" else self.high * self.scale
        return low, high

    @property
    def column_scale(self) -> float:
        """The unit of the stored values. MontePython does not rescale a likelihood's derived parameters."""
        return 1 if self.role == "derived_lkl" else self.scale


def read_chain(path: str | Path, burn_in: float | None = None) -> tuple[Chain, RecordedRun | None]:
    """Read the samples of a run.

    Args:
        path: A Cobaya `output` prefix, a MontePython output directory, or a chain file of either.
        burn_in: The fraction of each file's rows to discard. The default is 0.3 for a Metropolis chain, and 0 for any
            other or if the `post` block has `skip`.

    Returns:
        The samples, and the record of their run. A MontePython chain of other likelihoods has no record.
    """
    prefix = _COBAYA_FILE_SUFFIX.sub("", str(path))
    for stem in f"{prefix}.", f"{prefix}/":
        if (record_path := Path(f"{stem}updated.yaml")).is_file():
            run = RecordedRun.read(record_path)
            return _add_run_metadata(_read_cobaya_chain(record_path, run, Path(prefix).name, burn_in), run), run
    directory = Path(path).parent if Path(path).is_file() else Path(path)
    if not (directory / "log.param").is_file():
        raise InputError(
            f"{path}: no chain. Give the `output` of a Cobaya run (there is no {prefix}.updated.yaml), "
            "or a MontePython output directory with its log.param."
        )
    record_path = directory / MONTEPYTHON_RECORD_NAME
    montepython_run = RecordedRun.read(record_path) if record_path.is_file() else None
    chain = _read_montepython_chain(directory, montepython_run, METROPOLIS_BURN_IN if burn_in is None else burn_in)
    return _add_run_metadata(chain, montepython_run) if montepython_run else chain, montepython_run


def _read_cobaya_chain(record_path: Path, run: RecordedRun, label: str, burn_in: float | None) -> Chain:
    """Return the samples of the Cobaya run whose `updated.yaml` is `record_path`, at temperature 1."""
    sampler, files = RecordedSampler.read(record_path), read_cobaya_files(record_path)
    for file in files:
        if len(file.table) and not (file.names[:2] == _LEADING_COLUMNS and set(run.parameters.priors) <= {*file.names}):
            raise InputError(f"{file.path}: its columns do not match the parameters in {record_path}.")
    prefix = str(record_path).removesuffix("updated.yaml").rstrip(".")
    chi2_columns = {name: f"chi2__{name}" for name in run.info.get("likelihood") or ()}
    burn_in = sampler.default_burn_in if burn_in is None else burn_in
    columns, file_offsets = _join_files(files, [*run.parameters.priors, *chi2_columns.values()], burn_in, prefix)
    minus_log_posterior = columns["minuslogpost"]
    weights = columns["weight"] * np.exp((1 - sampler.temperature) * (minus_log_posterior - minus_log_posterior.min()))
    non_parameter_pattern = re.compile(r"(weight|minuslogpost|minuslogprior|chi2)(__.*)?")
    parameters, file_flags = _select_finite_columns(
        {name: columns[name] for name in columns if not non_parameter_pattern.fullmatch(name)}, files
    )
    return Chain(
        label=label,
        columns=parameters,
        weights=weights,
        file_offsets=file_offsets if sampler.is_markov_chain else file_offsets[:0],
        ranges={name: pdf.support() for name, pdf in run.parameters.priors.items()},
        file_flags=sampler.check_completion(files) + file_flags,
        goodness_of_fit=[
            run.compute_goodness([name], columns[column]) for name, column in chi2_columns.items() if column in columns
        ],
    )


def _read_montepython_chain(directory: Path, run: RecordedRun | None, burn_in: float) -> Chain:
    """Return the samples in a MontePython output `directory`, in physical units."""
    log_path = directory / "log.param"
    log_text = register_input(log_path).read_text(errors="replace")
    parameters = _parse_montepython_parameters(log_text, log_path)
    sampled_names = [name for name, parameter in parameters.items() if parameter.step_size != 0]
    derived_names = [
        name for role in ("derived", "derived_lkl") for name in parameters if parameters[name].role == role
    ]
    names = sampled_names + derived_names
    files = read_chain_files(directory, r".*__\d+\.txt", [*_LEADING_COLUMNS, *names])
    stored_columns, file_offsets = _join_files(files, sampled_names, burn_in, str(directory))
    columns, file_flags = _select_finite_columns(
        {name: stored_columns[name] * parameters[name].column_scale for name in names}, files
    )
    # A chain stores only the sum over all experiments, and the run's record counts only this package's data.
    minus_two_loglike = 2 * stored_columns["minuslogpost"]
    if run and _MONTEPYTHON_SINGLE_EXPERIMENT.search(log_text):
        goodness = run.compute_goodness(list(run.info["likelihood"]), minus_two_loglike)
    else:
        goodness = GoodnessOfFit("all experiments", float(minus_two_loglike.min()), None)
    return Chain(
        label=directory.resolve().name,
        columns=columns,
        weights=stored_columns["weight"],
        file_offsets=file_offsets,
        ranges={name: parameters[name].bounds for name in sampled_names},
        file_flags=file_flags,
        goodness_of_fit=[goodness],
    )


def _parse_montepython_parameters(log_text: str, log_path: Path) -> dict[str, _MontePythonParameter]:
    """Return the entries of `data.parameters` in the text of a `log.param`."""
    parameters = {}
    for line_number, line in enumerate(log_text.splitlines(), 1):
        if match := _MONTEPYTHON_PARAMETER.match(line.partition("#")[0]):
            try:
                _, low, high, step_size, scale, *_, role = ast.literal_eval(match[3])
            except (ValueError, SyntaxError):
                raise InputError(f"{log_path}, line {line_number}: expected a list of 6 or more literals.") from None
            parameters[match[2]] = _MontePythonParameter(low, high, step_size, scale, role)
    return parameters


def _add_run_metadata(chain: Chain, run: RecordedRun) -> Chain:
    """Return `chain` with the normal priors, the LaTeX labels and the theory's parameter bounds of `run`."""
    normal_priors = {
        name: (pdf.mean(), pdf.std())
        for name, pdf in run.parameters.priors.items()
        if pdf.dist.name == "norm" and name in chain.ranges
    }
    chain = replace(chain, normal_priors=normal_priors, latex_labels=run.latex_labels)
    try:
        return replace(chain, theory_bounds=run.compute_bounded_samples(chain.columns, chain.weights))
    except InputError as error:
        flag = Flag(f"The theory's parameter bounds are unchecked: {error}")
        return replace(chain, file_flags=[*chain.file_flags, flag])


def _join_files(
    files: Sequence[ChainFile], required_names: Collection[str], burn_in: float, prefix: str
) -> tuple[dict[str, NDArray], NDArray]:
    """Return the columns of `files` after burn-in and without rows of zero weight, and each file's first row."""
    files = [file for file in files if len(file.table)]
    tables = []
    for file in files:
        if file.names != files[0].names:
            raise InputError(
                f"{file.path} and {files[0].path} have different columns. Remove the file that belongs to another run."
            )
        file.validate_samples(required_names)
        table = file.table[int(burn_in * len(file.table)) :]
        if table[:, 0].any():
            tables.append(table[table[:, 0] > 0])
    if (row_count := sum(map(len, tables))) < _MIN_ROW_COUNT:
        raise InputError(
            f"{prefix}: there are {row_count} samples after burn-in, expected >= {_MIN_ROW_COUNT}. "
            "Run the chain for longer."
        )
    return dict(zip(files[0].names, np.concatenate(tables).T, strict=True)), np.cumsum([0, *map(len, tables[:-1])])


def _select_finite_columns(
    columns: Mapping[str, NDArray], files: Sequence[ChainFile]
) -> tuple[dict[str, NDArray], list[Flag]]:
    """Return the `columns` that are finite, and a flag for each that is only partly finite."""
    finite_columns, file_flags = {}, []
    for name, column in columns.items():
        if np.isfinite(column).all():
            finite_columns[name] = column
        elif np.isfinite(column).any():
            location = next(filter(None, (file.describe_non_finite([name]) for file in files)))
            file_flags.append(Flag(f"{location}, so that parameter is omitted."))
    return finite_columns, file_flags
