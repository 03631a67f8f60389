"""`AngularSpectra` with a public data set's files and defaults."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any, ClassVar

from cobaya.log import get_logger

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.public import DES_Y1_SHEAR, DESI_LRG_PLANCK, PublicData, des_height_priors, desi_shot_noise
from heft_likelihoods.data.text_tables.readers import read_table
from heft_likelihoods.inference.builder import LikelihoodData
from heft_likelihoods.likelihood.config import LikelihoodOptions, Selection, TracerPair, select_spectra
from heft_likelihoods.likelihood.marginalisation import build_scalar_prior, list_bin_amplitude_entries
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.statistics.band_powers import SHOT_NOISE, BandPowers
from heft_likelihoods.statistics.base import StatisticKey
from heft_likelihoods.tracers.bias import FIRST_ORDER_BIAS, LINEAR_BIAS
from heft_likelihoods.tracers.lensing import MAGNIFICATION_SLOPE, SHEAR_CALIBRATION
from heft_likelihoods.tracers.parameters import Nuisance
from heft_likelihoods.tracers.redshifts import SHIFT

__all__ = ["DESILRGxPlanck", "DESY1Shear", "PublicSpectra"]

PUBLISHED_NZ_BIN_COUNT = 40


class PublicSpectra(AngularSpectra):
    """Base class of the public data sets: supports `cobaya-install`, and declares tracers without opening files."""

    path: str | None = None
    _is_abstract = True
    _public_data: ClassVar[PublicData]
    _tracer_pairs: ClassVar[Sequence[TracerPair]]
    _directory_name: ClassVar[str]

    @classmethod
    def get_path(cls, path: str) -> str:
        return str(Path(path, "data", cls._directory_name))

    @classmethod
    def is_installed(cls, path: str = "", data: bool = True, **_: Any) -> bool:
        return not data or cls._public_data.is_installed(path)

    @classmethod
    def install(cls, path: str = "", data: bool = True, no_progress_bars: bool = False, **_: Any) -> bool:
        with convert_input_errors(get_logger(cls.__name__)):
            if data:
                cls._public_data.download_files(cls.get_path(path), progress=not no_progress_bars)
        return True

    @classmethod
    def select_spectra(cls, options: LikelihoodOptions) -> Selection:
        if options.data is not None:
            raise InputError(
                f"{cls.__name__} doesn't take `data`. Set `path` to its data directory, or use AngularSpectra."
            )
        for name, kind in options.kinds.items():
            if name not in cls._public_data.kinds or kind not in (None, cls._public_data.kinds[name]):
                raise InputError(
                    f"tracers.{name}: the tracers of {cls._public_data.name} are {dict(cls._public_data.kinds)}."
                )
        selection = select_spectra(
            options,
            cls._public_data.kinds,
            [StatisticKey(BandPowers.name, pair) for pair in cls._tracer_pairs],
            cls._public_data.name,
        )
        return replace(selection, has_default_ranges=options.spectra == cls.read_options(cls.get_defaults()).spectra)

    @classmethod
    def list_sampled_modes(cls, options: LikelihoodOptions, selection: Selection) -> list[str]:
        # The data can't be opened yet, so there is one mode per n(z) bin, even if the covariance has lower rank.
        names = []
        for name, (_, prior_options) in list_bin_amplitude_entries(options, selection).items():
            if not prior_options.sample:
                continue
            if prior_options.cov:
                mode_count = max(read_table(prior_options.cov).shape)
            elif prior_options.realisations:
                mode_count = read_table(prior_options.realisations).shape[1]
            else:
                mode_count = PUBLISHED_NZ_BIN_COUNT
            names += [f"{name}_{index}" for index in range(mode_count)]
        return names

    @property
    def data_directory(self) -> str:
        """The directory of the data files."""
        if self.path:
            return self.path
        if self.packages_path and Path(directory := self.get_path(self.packages_path)).is_dir():
            return directory
        raise InputError(
            f"The files of {self._public_data.name} aren't installed. Run `cobaya-install heft_likelihoods."
            f"{type(self).__name__} -p PACKAGES`, or set `path` to a directory that contains them."
        )


class DESILRGxPlanck(PublicSpectra):
    """DESI luminous red galaxies × Planck PR3 lensing (White et al. 2022), with the priors of Sailer et al. 2024."""

    _public_data = DESI_LRG_PLANCK
    _directory_name = "desi_lrg_planck"
    _tracer_pairs = tuple(
        (f"lrg{index}", second_tracer) for index in range(1, 5) for second_tracer in (f"lrg{index}", "kappa")
    )
    _magnification_slopes: ClassVar = {"lrg1": 0.972, "lrg2": 1.044, "lrg3": 0.974, "lrg4": 0.988}
    _slope_error: ClassVar = 0.1
    _relative_shot_noise_error: ClassVar = 0.3
    _typical_b1: ClassVar = {"lrg1": 0.9, "lrg2": 1.05, "lrg3": 1.3, "lrg4": 1.4}

    @classmethod
    def build_default_params(cls, options: LikelihoodOptions, selection: Selection) -> dict[str, Any]:
        params = super().build_default_params(options, selection)
        for name in cls._magnification_slopes.keys() & selection.tracers.keys():
            slope = params[Nuisance(MAGNIFICATION_SLOPE, (name,)).name]
            slope["prior"] = {"dist": "norm", "loc": cls._magnification_slopes[name], "scale": cls._slope_error}
            slope["ref"]["loc"] = cls._magnification_slopes[name]
            if selection.tracers[name].bias == "heft":
                bias = params[Nuisance(FIRST_ORDER_BIAS, (name,)).name]
                bias["prior"] = {"min": 0.0, "max": 3.0}
                bias["ref"]["loc"] = cls._typical_b1[name]
            else:
                params[Nuisance(LINEAR_BIAS, (name,)).name]["ref"]["loc"] = 1 + cls._typical_b1[name]
        return params

    def read_data(self) -> LikelihoodData:
        shot_noise = desi_shot_noise(self.data_directory)
        priors = [
            build_scalar_prior(Nuisance(SHOT_NOISE, (name, name)), value, self._relative_shot_noise_error * value)
            for name, value in shot_noise.items()
        ]
        return LikelihoodData(self._public_data.read(self.data_directory), self.selection, priors, {})


class DESY1Shear(PublicSpectra):
    """DES-Y1 cosmic shear (Nicola et al. 2021), with the calibration of Ruiz-Zapatero et al. 2023."""

    _public_data = DES_Y1_SHEAR
    _directory_name = "desy1_shear"
    _tracer_pairs = tuple(combinations_with_replacement(DES_Y1_SHEAR.kinds, 2))
    _shear_calibration: ClassVar = 0.012
    _shift_errors: ClassVar = {"src0": 0.017, "src1": 0.017, "src2": 0.013, "src3": 0.015}

    @classmethod
    def build_default_params(cls, options: LikelihoodOptions, selection: Selection) -> dict[str, Any]:
        names = [Nuisance(SHEAR_CALIBRATION, (tracer,)).name for tracer in selection.tracers]
        calibrations = {name: cls._shear_calibration for name in names if name not in options.marginalise}
        return super().build_default_params(options, selection) | calibrations

    def read_data(self) -> LikelihoodData:
        shift_priors = [
            build_scalar_prior(Nuisance(SHIFT, (name,)), 0.0, scale) for name, scale in self._shift_errors.items()
        ]
        covariance_forms: set[str] = {
            prior.published for prior in self.options.marginalise.values() if prior and prior.published
        }
        priors_by_form = {
            form: des_height_priors(self.data_directory, diagonal=form == "diagonal") for form in covariance_forms
        }
        source = self._public_data.read(self.data_directory)
        return LikelihoodData(source, self.selection, shift_priors, priors_by_form)
