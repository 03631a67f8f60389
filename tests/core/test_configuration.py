from typing import Literal

import pytest

from heft_likelihoods.core.configuration import Options, parse_options
from heft_likelihoods.core.errors import InputError


class SpectrumOptions(Options):
    ell: tuple[float, float]
    bias: Literal["heft", "linear"] = "heft"


class RunOptions(Options):
    spectra: list[SpectrumOptions] = []  # noqa: RUF012
    fiducial: str | SpectrumOptions | None = None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"spectrum": []}, "run: unknown option 'spectrum'. Did you mean 'spectra'?"),
        ({"spectra": [{"ell": [1, 2]}, {"el": 1}]}, "run.spectra[1]: unknown option 'el'. Did you mean 'ell'?"),
        ({"spectra": [{}]}, "run.spectra[0]: 'ell' is required."),
        ({"spectra": [{"ell": [1]}]}, "run.spectra[0].ell: [1] has too few items."),
        ({"spectra": [{"ell": [1, float("nan")]}]}, "run.spectra[0].ell[1]: should be a finite number; found nan."),
        ({"spectra": [3]}, "run.spectra[0]: should be a mapping; found 3."),
        ({"fiducial": {"ell": [1, 2], "bias": "x"}}, "run.fiducial.bias: should be 'heft' or 'linear'; found 'x'."),
        ({"fiducial": {"el": [1, 2]}}, "run.fiducial: unknown option 'el'. Did you mean 'ell'?"),
        ({"fiducial": {"bias": "heft"}}, "run.fiducial: 'ell' is required."),
    ],
)
def test_error_names_option_path_and_cause(value, message):
    with pytest.raises(InputError) as error:
        parse_options(RunOptions, value, "run")
    assert str(error.value) == message


def test_strings_and_numbers_are_coerced():
    assert parse_options(dict[str, SpectrumOptions], {"g": {"ell": ["1e2", 600]}}, "run")["g"].ell == (100, 600)
    assert parse_options(RunOptions, {"fiducial": 0}, "run").fiducial == "0"
