"""Posterior samples in Cobaya's chain format, for GetDist and `heft compare`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

import yaml
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.parameter_names import LATEX, compute_derived_parameters, find_formula
from heft_likelihoods.sbi.flows.training_set import Prior

BBN = (0.02268, 0.00038)
"""The mean and σ of Ω_b h² from nucleosynthesis, as in SimBIG (Hahn et al. 2023)."""

_LIKELIHOOD = "heft_likelihoods.FlowPosterior"
_SAMPLER = "heft_sbi_infer"
_MIN_EFFECTIVE_SAMPLE_SIZE = 100
_MIN_WEIGHT = 1e-6


@dataclass(frozen=True, eq=False)
class WeightedSamples:
    """Independent, weighted samples. `log_priors` has the training prior as "0", as Cobaya names it, and any other."""

    columns: Mapping[str, NDArray]
    weights: NDArray
    log_priors: Mapping[str, NDArray]
    log_likelihood: NDArray
    run_config: Mapping[str, Any]

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size."""
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    def format_summary(self) -> str:
        """Return each parameter's median and its distances to the 16th and 84th percentiles."""
        lines, name_width = [], max(map(len, self.columns))
        for name, values in self.columns.items():
            low, median, high = np.quantile(values, [0.16, 0.5, 0.84], weights=self.weights, method="inverted_cdf")
            lines.append(f"{name:{name_width}} {median:#9.4g}  +{high - median:#.2g} -{median - low:#.2g}")
        return "\n".join(lines)

    def save(self, prefix: str | Path, likelihood_options: Mapping[str, Any]) -> None:
        """Write PREFIX.1.txt, and PREFIX.updated.yaml with `run_config` and `likelihood_options`."""
        log_prior = sum(self.log_priors.values())
        table = {"weight": self.weights, "minuslogpost": -log_prior - self.log_likelihood, **self.columns}
        table |= {"minuslogprior": -log_prior, **{f"minuslogprior__{name}": -x for name, x in self.log_priors.items()}}
        table |= dict.fromkeys(("chi2", f"chi2__{_LIKELIHOOD}"), -2 * self.log_likelihood)
        run_config = {"likelihood": {_LIKELIHOOD: dict(likelihood_options)}, **self.run_config}
        with (
            write_atomically(f"{prefix}.1.txt") as chain_path,
            write_atomically(f"{prefix}.updated.yaml") as config_path,
        ):
            rows = np.transpose(list(table.values()))
            np.savetxt(chain_path, rows, fmt="%.8g", header=" ".join(table), encoding="utf-8")
            config_path.write_text(yaml.safe_dump(run_config, sort_keys=False), encoding="utf-8")


def sample_posterior(
    ensemble: Ensemble,
    observation: Mapping[str, NDArray],
    sample_count: int,
    seed: int,
    bbn: tuple[float, float] | None,
) -> WeightedSamples:
    """Return samples of the posterior, reweighted by a normal prior on Ω_b h² if `bbn` gives its mean and σ."""
    theta = ensemble.sample_parameters(observation, sample_count, np.random.default_rng(seed))[0]
    weights, extra_log_priors = np.ones(sample_count), {}
    run_config: dict[str, Any] = {}
    if bbn:
        log_bbn = _compute_bbn_log_prior(dict(zip(ensemble.names, theta.T, strict=True)), bbn)
        weights = np.exp(log_bbn - log_bbn.max())
        is_significant = weights > _MIN_WEIGHT
        theta, weights = theta[is_significant], weights[is_significant]
        extra_log_priors = {"bbn": log_bbn[is_significant]}
        run_config["prior"] = {"bbn": f"lambda ombh2: stats.norm.logpdf(ombh2, {bbn[0]}, {bbn[1]})"}
    columns = dict(zip(ensemble.names, theta.T, strict=True))
    log_densities = (prior.compute_log_density(columns[name]) for name, prior in ensemble.priors.items())
    log_prior = sum(log_densities) + np.zeros(len(theta))  # a uniform prior's is a scalar
    columns |= compute_derived_parameters(columns, ["S8", "H0", "ombh2"])
    run_config["params"] = {name: _build_parameter_config(name, ensemble.priors.get(name)) for name in columns}
    run_config["sampler"] = {_SAMPLER: {"sampler_type": "uncorrelated", "seed": seed}}
    log_likelihood = ensemble.build_log_density(observation)(theta) - log_prior
    samples = WeightedSamples(columns, weights, {"0": log_prior, **extra_log_priors}, log_likelihood, run_config)
    if bbn and samples.effective_sample_size < _MIN_EFFECTIVE_SAMPLE_SIZE:
        raise InputError(
            f"The prior ombh2 = {bbn[0]:g} ± {bbn[1]:g} leaves {samples.effective_sample_size:.0f} effective samples "
            f"of {sample_count}; expected at least {_MIN_EFFECTIVE_SAMPLE_SIZE}. Raise --samples, unless the prior "
            "lies outside the posterior."
        )
    return samples


def validate_output_prefix(prefix: str | Path) -> None:
    """Reject the prefix of another sampler's run, even with `--force`: its chain files would be read with this one."""
    config_path = Path(f"{prefix}.updated.yaml")
    if config_path.exists() and _SAMPLER not in config_path.read_text(encoding="utf-8", errors="replace"):
        raise InputError(f"{config_path} belongs to a Cobaya run. Write to another prefix.")


def _compute_bbn_log_prior(columns: Mapping[str, NDArray], bbn: tuple[float, float]) -> NDArray:
    """Return the log-density of each sample's Ω_b h² under a normal with the mean and σ in `bbn`."""
    if not (ombh2_formula := find_formula("ombh2", columns)):
        raise InputError(f"A prior on ombh2 requires ombh2, or omegab and h, but the flows have {', '.join(columns)}.")
    return stats.norm.logpdf(ombh2_formula.evaluate(columns), *bbn)


def _build_parameter_config(name: str, prior: Prior | None) -> dict[str, Any]:
    """Return a parameter's entry in Cobaya's `params`. One without a prior is derived."""
    latex = {"latex": LATEX[name]} if name in LATEX else {}
    if prior is None:
        return {"derived": True, **latex}
    if prior.scale is None:
        return {"prior": {"min": prior.low, "max": prior.high}, **latex}
    a, b = map(float, prior.distribution.args)
    return {"prior": {"dist": "truncnorm", "a": a, "b": b, "loc": prior.loc, "scale": prior.scale}, **latex}
