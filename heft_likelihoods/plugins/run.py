"""Reading of a run, and construction of its Cobaya `Model`."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cobaya.component import get_component_class
from cobaya.input import load_input_dict, update_info
from cobaya.log import LoggedError
from cobaya.model import Model
from cobaya.yaml import InputImportError, InputSyntaxError

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.forking import validate_not_forked
from heft_likelihoods.cosmology.inputs import COSMOLOGY_NAMES
from heft_likelihoods.inference.posterior import DERIVED_FUNCTIONS
from heft_likelihoods.likelihood.config import build_unknown_parameter_error
from heft_likelihoods.likelihood.nuisances import collect_nuisances
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.run_validation import validate_run
from heft_likelihoods.plugins.theories.boltzmann import MISSING_SOLVER_MESSAGE, Boltzmann
from heft_likelihoods.plugins.theories.pure import SPECTRA_REQUIREMENT

RunInput = str | Path | Mapping[str, Any]


def read_run(run: RunInput) -> dict[str, Any]:
    """Read and validate a run, given as a path, as YAML text or as a dictionary."""
    if isinstance(run, str | Path) and "\n" not in str(run) and not Path(run).is_file():
        raise InputError(f"{run}: no such run file.")
    with convert_cobaya_errors(run):
        info = load_input_dict(run)
    if not isinstance(info, Mapping) or not info.get("likelihood"):
        raise InputError(f"{run if isinstance(run, str | Path) else 'The run'} has no `likelihood` block.")
    validate_run(info)
    return dict(info)


def open_model(run: RunInput) -> Model:
    """Return Cobaya's `Model` of a run. Unlike `cobaya.get_model`, this doesn't configure logging."""
    validate_not_forked()
    info = read_run(run)
    with convert_cobaya_errors(run):
        updated_info = update_info({key: value for key, value in info.items() if key not in ("sampler", "post")})
        try:
            return Model(
                info_params=updated_info.get("params"),
                info_likelihood=updated_info.get("likelihood"),
                info_prior=updated_info.get("prior"),
                info_theory=updated_info.get("theory"),
                packages_path=info.get("packages_path"),
            )
        except LoggedError as error:
            raise _explain_model_error(str(error), updated_info) or error from None


def find_component_class(name: str, block: Any, kind: str) -> Any:
    """Return the class, instance or function that the `block` of the theory or likelihood `name` describes."""
    options = block if isinstance(block, Mapping) else {"external": block}
    return options.get("external") or get_component_class(name, kind, options.get("python_path"), options.get("class"))


def _explain_model_error(message: str, info: Mapping[str, Any]) -> InputError | None:
    """Return an error with advice for a `message` that Cobaya raises before the components validate the run."""
    if message.startswith(f"Requirement {SPECTRA_REQUIREMENT} of"):
        return InputError("The run needs one of heft_likelihoods.HEFT, .Halofit and .Boltzmann under `theory`.")
    for name, block in (info.get("theory") or {}).items():
        is_unsatisfied = message.startswith((f"Requirement Pk_grid of {name} is not", f"Component '{name}' seems not"))
        if is_unsatisfied and find_component_class(name, block, "theory") is Boltzmann:
            return InputError(MISSING_SOLVER_MESSAGE)
        if is_unsatisfied and "seems not" in message and not block.get("input_params"):
            return InputError(
                f"Other components take all the parameters of {name}. List them under its `input_params`."
            )
    if message.startswith(("Could not find anything to use input", "Could not find whom to assign output")):
        valid_names = []
        for name, block in info["likelihood"].items():
            component = find_component_class(name, block, "likelihood")
            if isinstance(component, type) and issubclass(component, AngularSpectra):
                valid_names += [
                    *COSMOLOGY_NAMES,
                    *DERIVED_FUNCTIONS,
                    *collect_nuisances(component.select_spectra(component.read_options(block))),
                ]
        if valid_names and (unknown_names := sorted(set(re.findall(r"'(.+?)'", message)) - set(valid_names))):
            return build_unknown_parameter_error(unknown_names[0], valid_names, "params")
    return None


@contextmanager
def convert_cobaya_errors(run: RunInput) -> Iterator[None]:
    """Convert Cobaya's exceptions about `run` to a one-line `InputError`."""
    try:
        yield
    except (LoggedError, InputSyntaxError, InputImportError) as error:
        message = " ".join(str(error).split())
        raise InputError(re.sub(r"^Failed to get defaults for [^[]*\[(.*)\]$", r"\1", message)) from None
    except (TypeError, AttributeError, UnicodeError, ArithmeticError) as error:  # Cobaya rarely checks a block's type
        name = run if isinstance(run, str | Path) else "The run"
        raise InputError(f"{name}: Cobaya can't use it: {error}") from error


def get_spectra_likelihood(model: Model, name: str | None = None) -> AngularSpectra:
    """Return the run's `AngularSpectra`: the only one, or the one named `name`."""
    likelihoods = {
        key: component for key, component in model.likelihood.items() if isinstance(component, AngularSpectra)
    }
    if name is None and len(likelihoods) == 1:
        return next(iter(likelihoods.values()))
    if name not in likelihoods:
        raise InputError(
            f"Choose one of the run's angular-spectrum likelihoods with --likelihood: {list(likelihoods)}."
        )
    return likelihoods[name]


def configure_terminal_logging() -> None:
    """Log INFO and WARNING records to stderr. The command prints errors itself, so they are filtered out."""
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(lambda record: record.levelno < logging.ERROR)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])
