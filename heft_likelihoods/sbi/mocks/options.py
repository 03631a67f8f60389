"""The settings file of `heft sbi simulate`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

import yaml
from heft_likelihoods.core.configuration import Options, parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input
from heft_likelihoods.simulation.galaxies.halos import MIN_HALO_PARTICLE_COUNT
from heft_likelihoods.simulation.galaxies.survey_geometry import Selection
from heft_likelihoods.simulation.settings import Settings

TRAINING = "training"

_Positive = Annotated[float, Field(gt=0)]


class TruncatedNormalOptions(Options):
    """A normal distribution, truncated to a range."""

    loc: float
    scale: _Positive
    min: float
    max: float


PriorOption = float | tuple[float, float] | TruncatedNormalOptions
"""A parameter's fixed value, or the distribution that it is drawn from."""


class SolverOptions(Options):
    """The options of the built-in N-body solver."""

    box: float = 250.0  # Mpc/h
    particles: int = 192  # per side
    z: float = 0.5
    mesh: int | None = None  # force mesh cells per side; by default twice `particles`
    steps: int = 12

    def build_settings(self) -> Settings:
        """Build the solver's settings, which validates the options."""
        # No field is filtered, so any cutoff below the Nyquist frequency of every lattice works.
        return Settings(self.box, self.particles, (self.z,), self.mesh, self.steps, cutoff=20 / max(self.box, 10))


class MockSetOptions(Options):
    """The options of one set of mocks."""

    simulations: int | None = Field(None, ge=1, le=100_000)  # by default, the rows of `table`
    hods: int = Field(10, ge=1, le=10_000)  # for each simulation
    hod: Literal["full", "simple"] = "full"
    params: dict[str, PriorOption] = Field(default_factory=dict)
    finder: Literal["overdensity", "friends"] = "overdensity"
    rockstar: str | None = None  # the path of each simulation's halos, with {} for its 0-based index
    table: str | None = None  # each simulation's omegam, omegab, h, ns and sigma8

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.simulations is None and self.table is None:
            raise ValueError("give the number of `simulations`, or a `table` of their cosmologies.")
        if self.rockstar is not None and "finder" in self.model_fields_set:
            raise ValueError("`rockstar` supplies the halos, so no halo finder runs. Remove `finder`.")
        return self


class SurveyOptions(Selection):
    """A survey's selection, and the weighting of its bispectrum."""

    randoms: int = Field(4_000_000, ge=1000, le=100_000_000)
    omegam: float = Field(0.31, ge=0.05, le=1)  # the estimator's fiducial value, in every mock
    fkp_power: float = Field(1e4, ge=0, le=1e12)  # (Mpc/h)³
    repeats: float = Field(0.05, ge=0)  # upper limit on the mean number of repetitions of the survey's volume


class BinningOptions(Options):
    """The bins of the bispectrum, as in `heft bispectrum`."""

    kmax: _Positive = 0.5
    dk: _Positive | None = None
    grid: int | None = None
    box: _Positive | None = None  # side of the cube that encloses a survey, Mpc/h


class MockSettings(Options):
    """A training set and its test sets, which share the survey and the binning."""

    training: MockSetOptions
    tests: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], MockSetOptions] = Field(default_factory=dict)
    solver: SolverOptions = SolverOptions()
    survey: SurveyOptions | None = None
    bispectrum: BinningOptions = BinningOptions()
    min_particles: int = Field(MIN_HALO_PARTICLE_COUNT, ge=1)
    min_galaxies: int = Field(100, ge=3)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if TRAINING in self.tests:
            raise ValueError(f"a test can't be named {TRAINING!r}.")
        if (self.survey is None) != (self.bispectrum.box is None):
            raise ValueError("`bispectrum.box` is the cube that encloses a `survey`. Give both or neither.")
        if self.min_particles < MIN_HALO_PARTICLE_COUNT and not all(options.rockstar for options in self.sets.values()):
            raise ValueError(
                f"min_particles = {self.min_particles} is below the {MIN_HALO_PARTICLE_COUNT} that `finder` needs."
            )
        return self

    @property
    def sets(self) -> dict[str, MockSetOptions]:
        """The training set and the test sets, by name."""
        return {TRAINING: self.training, **self.tests}


class _SettingsLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and reads 010 and 10:30 as neither octal nor base 60."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | float | str:
        for convert in int, float:
            with suppress(ValueError):
                return convert(node.value)
        return node.value


for _tag in "int", "float":
    _SettingsLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _SettingsLoader.construct_decimal)


def read_mock_settings(path: str | Path) -> MockSettings:
    """Return the settings in a YAML file."""
    try:
        contents = yaml.load(register_input(path).read_bytes(), _SettingsLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    return parse_options(MockSettings, contents, str(path))
