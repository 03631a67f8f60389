import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.sbi.mocks.options import read_mock_settings

SETTINGS = """training: {simulations: 010}
survey: {ra: [010, 050], z: [0.45, 0.6], fkp_power: 2.0e+4}
bispectrum: {box: 1800}
"""


def test_leading_zeros_are_decimal_and_file_is_registered(tmp_path):
    (path := tmp_path / "run.yaml").write_text(SETTINGS)
    with record_inputs() as inputs:
        settings = read_mock_settings(path)
    assert (settings.training.simulations, settings.survey.ra, settings.survey.fkp_power) == (10, (10, 50), 2e4)
    assert inputs == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SETTINGS + "training: {simulations: 5}\n", "duplicate key 'training' .* line 4"),
        (SETTINGS.replace("[010, 050]", "[1:30, 3:00]"), r"survey.ra\[0\]: should be a valid number"),
        (None, "No such file"),
    ],
)
def test_ambiguous_or_missing_settings_are_rejected(tmp_path, text, message):
    if text:
        (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_mock_settings(tmp_path / "run.yaml")
