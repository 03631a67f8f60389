"""A trained posterior, and its file format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.sbi.flows.autoregressive import (
    Flow,
    compute_mixture_log_density,
    compute_normal_log_density,
    sample_mixture,
)
from heft_likelihoods.sbi.flows.baseline import Baseline
from heft_likelihoods.sbi.flows.compression import BlockTransform, Compression
from heft_likelihoods.sbi.flows.outliers import OutlierDetector
from heft_likelihoods.sbi.flows.summary_tables import TableSchema
from heft_likelihoods.sbi.flows.training_set import Prior, extract_section

KIND, VERSION = "sbi flows", 1
_SAMPLE_CHUNK_SIZE = 100_000


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The posterior q(θ | summaries) = q(cosmology | summaries) q(other parameters | cosmology, summaries).

    Each factor is a stage: an equally weighted mixture of flows. Omitting the second marginalises its parameters
    exactly. The flows are densities of x, the parameters in the coordinates that make the `baseline` a unit normal.
    """

    priors: Mapping[str, Prior]
    compression: Compression
    baseline: Baseline
    stages: Sequence[Sequence[Flow]]
    outlier_detector: OutlierDetector
    training_theta: NDArray  # the first stage's parameters in the training split
    validation_theta: NDArray  # and in the validation split, which stops the training and ranks the flows
    schema: TableSchema = field(default_factory=lambda: TableSchema({}, {}, None, {}))
    training_metadata: Mapping[str, Any] = field(default_factory=dict)  # `record` in the file's header

    @property
    def names(self) -> list[str]:
        """The parameter names, with the cosmology first."""
        return list(self.priors)

    @property
    def first_stage_names(self) -> list[str]:
        """The cosmological parameters, or all parameters if none has a cosmological name."""
        return self.names[: self.stages[0][0].size]

    def sample_parameters(
        self,
        summaries: Mapping[str, NDArray],
        sample_count: int,
        rng: np.random.Generator,
        *,
        is_first_stage_only: bool = False,
    ) -> NDArray:
        """Sample the posterior of each row of `summaries`; shape (row_count, sample_count, parameter_count)."""
        context = self.compression(summaries)
        parameter_count = sum(flows[0].size for flows in (self.stages[:1] if is_first_stage_only else self.stages))
        samples, rows = [], np.repeat(np.arange(len(context)), sample_count)
        for chunk in np.split(rows, range(_SAMPLE_CHUNK_SIZE, len(rows), _SAMPLE_CHUNK_SIZE)):
            stage_context = context[chunk].astype(np.float32)
            for flows, _ in self._iterate_stages(parameter_count):
                stage_context = np.hstack([stage_context, sample_mixture(flows, stage_context, rng)])
            prediction = context[chunk, : len(self.names)]
            samples.append(self.baseline.transform_from_normal(stage_context[:, -parameter_count:], prediction))
        return np.concatenate(samples).reshape(len(context), sample_count, parameter_count)

    def build_log_density(
        self, observation: Mapping[str, NDArray], compiler: Callable[[Callable], Callable] = lambda function: function
    ) -> Callable[[NDArray], NDArray]:
        """Build the normalised log-posterior, a function of rows of all parameters or of the `first_stage_names`.

        `compiler` is applied to the flows' part of it, for instance to compile that with JAX.
        """
        context, baseline = self.compression(observation), self.baseline
        compute_correction = compiler(
            lambda x: self._compute_flow_log_density(x, context.astype(np.float32)) - compute_normal_log_density(x)
        )

        def compute_log_density(theta: NDArray) -> NDArray:
            clipped_theta = theta.clip(baseline.low[: theta.shape[1]], baseline.high[: theta.shape[1]])
            x, baseline_log_density = baseline.transform_to_normal(clipped_theta, context[:, : len(self.priors)])
            return np.where((theta == clipped_theta).all(axis=1), baseline_log_density + compute_correction(x), -np.inf)

        return compute_log_density

    def read_observation(self, path: str | Path, row: int | None = None) -> dict[str, NDArray]:
        """Read the summaries in a file, and check that they have the mocks' binning and aren't outliers."""
        observation = self.schema.read_observation(path, row)
        self.outlier_detector.validate_observation(observation, str(path))
        return observation

    def save(self, path: str | Path) -> None:
        """Write the file that `load_ensemble` reads."""
        arrays = {"fitted": self.training_theta, "choosing": self.validation_theta}
        arrays |= {f"baseline/{key}": array for key, array in asdict(self.baseline).items()}
        for i, (name, block) in enumerate(self.compression.blocks.items()):
            arrays |= {f"block{i}/{key}": array for key, array in vars(block).items()}
            arrays[f"regression{i}"] = self.compression.regressions[name]
            arrays[f"components{i}"] = self.outlier_detector.components[name]
            arrays[f"residuals{i}"] = self.outlier_detector.residuals[name]
        for i, flows in enumerate(self.stages):
            for j, flow in enumerate(flows):
                arrays |= {f"stage{i}/flow{j}/{key}": array for key, array in flow.to_arrays().items()}
        header = {
            "priors": {name: asdict(prior) for name, prior in self.priors.items()},
            "blocks": list(self.compression.blocks),
            "members": [len(flows) for flows in self.stages],
            "layout": vars(self.schema),
            "record": self.training_metadata,
        }
        save_result(path, KIND, VERSION, arrays, header)

    def _compute_flow_log_density(self, x: Any, context: NDArray) -> Any:
        """Return the flows' log-density of `x`, summed over the stages that its columns cover."""
        xp, total = x.__array_namespace__(), 0
        for flows, stage_slice in self._iterate_stages(x.shape[1]):
            stage_context = context
            if stage_slice.start:
                row_context = xp.broadcast_to(context, (len(x), context.shape[1]))
                stage_context = xp.concat([row_context, x[:, : stage_slice.start]], axis=1)
            total = total + compute_mixture_log_density(flows, x[:, stage_slice], stage_context)
        return total

    def _iterate_stages(self, parameter_count: int) -> Iterator[tuple[Sequence[Flow], slice]]:
        """Yield the flows and the parameter slice of each stage within the first `parameter_count` parameters."""
        start = 0
        for flows in self.stages:
            if start < parameter_count:
                yield flows, slice(start, start + flows[0].size)
            start += flows[0].size


def load_ensemble(path: str | Path) -> Ensemble:
    """Return the posterior that `heft sbi train` wrote."""
    arrays, header = load_result(path, KIND, VERSION)

    def read_block_arrays(prefix: str) -> dict[str, NDArray]:
        return {name: arrays[f"{prefix}{i}"] for i, name in enumerate(header["blocks"])}

    blocks = {name: BlockTransform(**extract_section(arrays, f"block{i}")) for i, name in enumerate(header["blocks"])}
    return Ensemble(
        priors={name: Prior(**prior) for name, prior in header["priors"].items()},
        compression=Compression(blocks, read_block_arrays("regression")),
        baseline=Baseline(**extract_section(arrays, "baseline")),
        stages=[
            [Flow.from_arrays(extract_section(arrays, f"stage{i}/flow{j}")) for j in range(member_count)]
            for i, member_count in enumerate(header["members"])
        ],
        outlier_detector=OutlierDetector(blocks, read_block_arrays("components"), read_block_arrays("residuals")),
        training_theta=arrays["fitted"],
        validation_theta=arrays["choosing"],
        schema=TableSchema.from_json(header["layout"]),
        training_metadata=header["record"],
    )
