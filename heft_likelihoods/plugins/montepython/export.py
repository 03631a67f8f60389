"""The likelihood directory, parameter file and proposal covariance that `heft montepython` writes."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cobaya.tools import resolve_packages_path
from cobaya.yaml import yaml_dump
from numpy.typing import NDArray

from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.data.text_tables.dataset import read_covariance
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.plugins.montepython.likelihood import (
    FORMAT_VERSION,
    RUN_FILE,
    EmulatorEvaluator,
    Evaluator,
    build_evaluator,
    compute_checksum,
)
from heft_likelihoods.plugins.run import RunInput, open_model, read_run

_GENERATED_MARKER = "Written by `heft montepython`"
_MODULE_TEMPLATE = '''\
"""{marker}. To change anything, edit the run and export it again."""

from heft_likelihoods.plugins.montepython import MontePythonRun
from montepython.likelihood_class import Likelihood


class {name}(Likelihood):
    def __init__(self, path, data, command_line):
        Likelihood.__init__(self, path, data, command_line)
        self.heft = MontePythonRun(self.folder, self.checksum, data, command_line.folder)
        self.use_nuisance = self.nuisance = self.heft.nuisances

    def loglkl(self, cosmo, data):
        return self.heft.loglkl(cosmo, data)
'''
# MontePython executes code that contains the likelihood's name, so the name must not shadow these identifiers.
_RESERVED_NAMES = {
    *("Likelihood", "MontePythonRun", "N", "elem", "experiments", "folder", "jumping", "lkl", "out", "param"),
    *("parameters", "path", "self", "version"),
}
_PRIOR_WIDTH_PER_STEP = 50  # for a proposal without a known covariance
_MAX_RESCALED_STEP = 1e-6  # a parameter with a step up to this size gets a power of ten as its scale


@dataclass(frozen=True, eq=False)
class Proposal:
    """The initial point of the chains, and the covariance of their steps."""

    start: NDArray
    covariance: NDArray
    origin: str  # of the covariance; empty if it is only scaled from the prior widths


class ExportResult(NamedTuple):
    """The paths that `export_run` wrote."""

    likelihood_directory: Path
    param_path: Path
    covmat_path: Path | None  # None if no covariance is known
    covariance_origin: str


def export_run(
    run: RunInput, montepython_directory: Path, name: str, *, should_fit: bool = True, force: bool = False
) -> ExportResult:
    """Install a run as a MontePython likelihood, and write NAME.param and NAME.covmat to the working directory.

    Args:
        run: The Cobaya run.
        montepython_directory: The root of MontePython's source tree, or its package directory.
        name: The likelihood's name in MontePython.
        should_fit: Whether to take the proposal from a best fit if the run has no chain.
        force: Whether to overwrite an existing NAME.param.
    """
    likelihood_directory, param_path = _find_likelihoods_directory(montepython_directory) / name, Path(f"{name}.param")
    _validate_likelihood_name(name)
    module_path = likelihood_directory / "__init__.py"
    if module_path.exists() and _GENERATED_MARKER not in module_path.read_text(errors="replace"):
        raise InputError(f"{likelihood_directory} is another likelihood. Choose another --name.")
    if param_path.exists() and not force:
        raise InputError(f"{param_path} exists. Choose another --name, or add --force.")
    evaluator = build_evaluator(open_model(run))
    if not evaluator.parameters.priors:
        raise InputError("The run samples no parameter.")

    info = read_run(run)
    exported_blocks: dict[str, Any] = {
        block: info[block] for block in ("theory", "likelihood", "params", "prior") if block in info
    }
    exported_blocks["packages_path"] = info.get("packages_path") or resolve_packages_path()
    text = yaml_dump({"format": FORMAT_VERSION, "working_directory": str(Path.cwd()), "run": exported_blocks})
    proposal = _build_proposal(evaluator, info, should_fit)
    texts_by_path = {
        likelihood_directory / RUN_FILE: text,
        likelihood_directory / f"{name}.data": f"{name}.checksum = '{compute_checksum(text)}'\n",
        module_path: _MODULE_TEMPLATE.format(marker=_GENERATED_MARKER, name=name),
        param_path: "\n".join([*_format_param_lines(evaluator, name, proposal), ""]),
    }
    covmat_path = Path(f"{name}.covmat") if proposal.origin else None
    if covmat_path:
        rows = (" ".join(f"{value:.17g}" for value in row) for row in proposal.covariance)
        class_names = evaluator.sampled_class_names
        header = ", ".join(class_names.get(parameter, parameter) for parameter in evaluator.parameters.priors)
        texts_by_path[covmat_path] = "\n".join([f"# {header}", *rows, ""])
    for path, content in texts_by_path.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(content, encoding="utf-8")
    return ExportResult(likelihood_directory, param_path, covmat_path, proposal.origin)


def _find_likelihoods_directory(montepython_directory: Path) -> Path:
    for package_directory in montepython_directory / "montepython", montepython_directory:
        if (package_directory / "MontePython.py").is_file() and (package_directory / "likelihoods").is_dir():
            return package_directory / "likelihoods"
    raise InputError(f"{montepython_directory} is not a MontePython tree: it has no montepython/MontePython.py.")


def _validate_likelihood_name(name: str) -> None:
    # MontePython assigns any line that contains "data." to `Data`, and any that contains "NAME." to the likelihood.
    is_reserved = name in _RESERVED_NAMES or keyword.iskeyword(name) or name.endswith("data") or "data".endswith(name)
    if is_reserved or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InputError(
            f"--name {name!r}: MontePython needs letters, digits and _, and misparses its reserved identifiers and "
            "names that end in 'data'. Try heft_run."
        )


def _build_proposal(evaluator: Evaluator, info: Mapping[str, Any], should_fit: bool) -> Proposal:
    """Build a proposal from the first available of the run's chain, its `covmat`, a fit, and the prior widths."""
    priors, names = evaluator.priors, list(evaluator.parameters.priors)
    if chain_proposal := _read_chain_proposal(info.get("output"), names):
        return replace(chain_proposal, start=chain_proposal.start.clip(priors.low, priors.high))
    start = np.array(list(evaluator.parameters.reference.values()))
    proposal = Proposal(start, np.diag(priors.width / _PRIOR_WIDTH_PER_STEP) ** 2, "")
    if should_fit and isinstance(evaluator, EmulatorEvaluator):
        fit = find_best_fit(evaluator.posterior)
        # MontePython aborts after 100 out-of-bounds initial steps, which a start on several prior bounds would cause.
        margin = np.minimum(fit.errors, (priors.high - priors.low) / 2)
        start = fit.x.clip(priors.low + margin, priors.high - margin)
        proposal = Proposal(start, fit.proposal_covariance, "the Fisher matrix at the best fit")
    return _read_covmat_proposal(info.get("sampler"), names, start) or proposal


def _read_chain_proposal(output: object, names: Sequence[str]) -> Proposal | None:
    """Return the most central sample and the covariance of the chain at `output`, if it samples exactly `names`."""
    if not isinstance(output, str):
        return None
    try:
        chain, _ = read_chain(output)
    except InputError:
        return None
    if set(chain.ranges) != set(names) or chain.effective_samples < len(names):
        return None
    x = np.transpose([chain.columns[name] for name in names])
    covariance = np.atleast_2d(np.cov(x.T, aweights=chain.weights))
    offsets = np.linalg.solve(np.linalg.cholesky(covariance), (x - np.average(x, 0, chain.weights)).T)
    return Proposal(x[(offsets**2).sum(axis=0).argmin()], covariance, f"the chain {output}")


def _read_covmat_proposal(sampler: Mapping[str, Any] | None, names: Sequence[str], start: NDArray) -> Proposal | None:
    """Return `start` with the covariance in the sampler's `covmat` file, if that has all of `names`."""
    for options in (sampler or {}).values():
        if isinstance(path := (options or {}).get("covmat"), str) and Path(path).is_file():
            stored_names = Path(path).read_text(encoding="utf-8-sig").partition("\n")[0].lstrip("#").split()
            if set(names) <= set(stored_names):
                indices = [stored_names.index(name) for name in names]
                return Proposal(start, read_covariance(path, len(stored_names))[np.ix_(indices, indices)], path)
    return None


def _format_param_lines(evaluator: Evaluator, name: str, proposal: Proposal) -> Iterator[str]:
    yield f"# {_GENERATED_MARKER}. The likelihood applies the run's normal priors, lambdas and fixed values."
    yield "# A range may be narrowed here. To change anything else, edit the run and export it again."
    yield f"data.experiments = ['{name}']\n"
    yield "# [start, min, max, step, scale, role]"
    priors, steps = evaluator.priors, np.sqrt(proposal.covariance.diagonal())
    rows = zip(evaluator.parameters.priors, proposal.start, priors.low, priors.high, steps, strict=True)
    for parameter, centre, low, high, step in sorted(rows, key=lambda row: row[0] not in evaluator.sampled_class_names):
        scale = 1.0 if step > _MAX_RESCALED_STEP else float(f"1e{np.floor(np.log10(max(abs(centre), step))):.0f}")
        role = "cosmo" if parameter in evaluator.sampled_class_names else "nuisance"
        limits = f"{_format_bound(low / scale, inward_sign=1)}, {_format_bound(high / scale, inward_sign=-1)}"
        values = f"{centre / scale:.10g}, {limits}, {step / scale:.3g}, {scale:g}, '{role}'"
        yield f"data.parameters[{_quote_string(evaluator.sampled_class_names.get(parameter, parameter))}] = [{values}]"
    for parameter in evaluator.derived_names:
        yield f"data.parameters[{_quote_string(parameter)}] = [0, None, None, 0, 1, 'derived_lkl']"
    yield ""
    for key, value in evaluator.class_arguments.items():
        literal = _quote_string(value) if isinstance(value, str) else repr(value)
        yield f"data.cosmo_arguments[{_quote_string(key)}] = {literal}"
    yield "data.N = 100000\ndata.write_step = 100"


def _format_bound(value: float, inward_sign: int) -> str:
    """Format a prior bound. MontePython ignores a bound of exactly −1, so that is moved inwards by one ulp."""
    if np.isinf(value):
        return "None"
    return repr(float(np.nextafter(value, inward_sign * np.inf) if value == -1 else value))


def _quote_string(text: str) -> str:
    if re.search(r"""[#'"=\\]""", text) or not text.isprintable():
        raise InputError(f"MontePython's parameter file can't contain {text!r}. Rename it.")
    return f"'{text}'"
