from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pipelines import ELL, build_namaster_windows

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.public import DESI_LRG_PLANCK
from heft_likelihoods.data.reader import read_dataset
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.data.windows import find_window_mismatch
from heft_likelihoods.likelihood.config import LikelihoodOptions, select_spectra
from heft_likelihoods.likelihood.instrument import apply_instrument_response
from heft_likelihoods.likelihood.scale_cuts import apply_range_cuts
from heft_likelihoods.statistics.band_powers import BandPowers

LINEAR_EDGES = np.arange(25, 526, 50)
LOG_EDGES = np.geomspace(20, 760, 11).astype(int)
CENTRES = (LINEAR_EDGES[1:] + LINEAR_EDGES[:-1] - 1) / 2
AUTO, CROSS = {"tracers": ["g", "g"]}, {"tracers": ["g", "kappa"]}


def build_top_hats(edges):
    return 1.0 * ((edges[:-1, None] <= ELL) & (edges[1:, None] > ELL))


TOP_HATS = build_top_hats(LINEAR_EDGES)


@pytest.fixture(params=["tables", "sacc"])
def data_writer(request, tmp_path, monkeypatch):
    """A function that writes g x g with normalised windows and g x kappa with `window`, and returns `data`."""
    monkeypatch.chdir(tmp_path)

    def write_files(window, **entry):
        np.savetxt("nz.txt", [[0, 0], [0.5, 1], [1, 0]])
        np.savetxt("cl.txt", np.column_stack([CENTRES, 1 / CENTRES]))
        np.savetxt("cov.txt", np.ones(2 * len(CENTRES)))
        np.save("auto.npy", TOP_HATS / 50)
        np.save("cross.npy", window)
        data = {
            "tracers": {"g": {"kind": "galaxies", "nz": "nz.txt"}, "kappa": {"kind": "cmb_lensing"}},
            "spectra": [
                AUTO | {"file": "cl.txt", "window": "auto.npy"},
                CROSS | {"file": "cl.txt", "window": "cross.npy", **entry},
            ],
            "covariance": "cov.txt",
        }
        if request.param == "tables":
            return data
        write_sacc(read_dataset(data, {}), "data.sacc")
        return "data.sacc"

    return write_files


def predict_linear_spectrum(data, **options):
    """Return the band powers of C(ℓ) = ℓ in the last selected spectrum."""
    dataset = read_dataset(data, {})
    kinds = {name: tracer.kind for name, tracer in dataset.tracers.items()}
    keys = [spectrum.key for spectrum in dataset.spectra]
    selection = select_spectra(LikelihoodOptions.model_validate(options), kinds, keys, dataset.source)
    spectrum = apply_instrument_response(apply_range_cuts(dataset, selection), selection).spectra[-1]
    return spectrum.window @ spectrum.window_ell


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        (TOP_HATS[::-1], "ell=49.5 is centred on ell=499.5"),
        (TOP_HATS[:, 20:], "20.0 multipoles below"),
        (TOP_HATS[:, 2:], "2.0 multipoles below"),
        (np.roll(TOP_HATS, 50, axis=1), "50.0 multipoles above"),
        (TOP_HATS[[0, 1, 2, 4, 3, 5, 6, 7, 8, 9]], "ell=199.5 is centred on ell=249.5"),
        (TOP_HATS[:, :470], "ell=499.5 is zero everywhere"),
    ],
)
def test_mismatched_windows_are_rejected_only_if_selected(data_writer, window, cause):
    data = data_writer(window / 50)
    with pytest.raises(InputError, match=f"g x kappa: .*{cause}.*window_ell_min"):
        predict_linear_spectrum(data)
    assert_allclose(predict_linear_spectrum(data, spectra=[AUTO]), CENTRES)
    unchecked_values = predict_linear_spectrum(data, spectra=[CROSS | {"check_window_ell": False}])
    assert_allclose(unchecked_values, window @ np.arange(window.shape[1]) / 50)


def test_mismatched_window_outside_scale_cuts_is_ignored(data_writer):
    data = data_writer(TOP_HATS[:, :470] / 50)
    assert_allclose(predict_linear_spectrum(data, spectra=[CROSS | {"ell": [None, 400]}]), CENTRES[:8])


def test_window_ell_min_sets_first_multipole(data_writer):
    assert_allclose(predict_linear_spectrum(data_writer(TOP_HATS[:, 20:] / 50, window_ell_min=20)), CENTRES)


def test_unit_height_top_hats_require_normalise_windows(data_writer):
    data = data_writer(TOP_HATS)
    with pytest.raises(InputError, match=r"g x kappa: the windows sum to 50, .*normalise_windows: true"):
        predict_linear_spectrum(data)
    assert_allclose(predict_linear_spectrum(data, spectra=[AUTO]), CENTRES)
    assert_allclose(predict_linear_spectrum(data, spectra=[CROSS | {"normalise_windows": True}]), CENTRES)
    tracers = {"g": {"normalise_windows": True}}
    assert_allclose(predict_linear_spectrum(data, tracers=tracers), CENTRES)
    overridden_values = predict_linear_spectrum(data, tracers=tracers, spectra=[CROSS | {"normalise_windows": False}])
    assert_allclose(overridden_values, 50 * CENTRES)
    with pytest.raises(InputError, match="disagree on `normalise_windows`"):
        predict_linear_spectrum(data, tracers=tracers | {"kappa": {"normalise_windows": False}})


@pytest.mark.parametrize("weights", [2 * ELL + 1, 1 / (ELL + 0.5), 100 / 50, 0.3 / 50])
def test_unnormalised_weights_require_normalise_windows(data_writer, weights):
    window = TOP_HATS * weights
    data = data_writer(window * 1.01)
    with pytest.raises(InputError, match="normalise_windows"):
        predict_linear_spectrum(data)
    expected = [np.average(ELL, weights=row) for row in window]
    assert_allclose(predict_linear_spectrum(data, tracers={"g": {"normalise_windows": True}}), expected)


@pytest.mark.parametrize("factor", [np.full(len(CENTRES), 0.8), CENTRES * (CENTRES + 1) / (2 * np.pi)])
def test_deliberately_scaled_window_is_applied_as_given(data_writer, factor):
    assert_allclose(predict_linear_spectrum(data_writer(factor[:, None] * TOP_HATS / 50)), factor * CENTRES)


def test_transfer_table_replaces_normalise_windows_only_if_it_normalises(data_writer):
    data = data_writer(TOP_HATS)
    for name, factor in ("inverse.txt", 1 / 50), ("calibration.txt", 1.1):
        table = np.column_stack([CENTRES, np.full(len(CENTRES), factor)])
        np.savetxt(name, table, header="ell, 1 / the sum of the band's window")
    assert_allclose(predict_linear_spectrum(data, spectra=[CROSS | {"transfer": "inverse.txt"}]), CENTRES)
    with pytest.raises(InputError, match="already divides"):
        predict_linear_spectrum(data, spectra=[CROSS | {"transfer": "inverse.txt", "normalise_windows": True}])
    calibrated = CROSS | {"transfer": "calibration.txt"}
    with pytest.raises(InputError, match="sum to 50"):
        predict_linear_spectrum(data, spectra=[calibrated])
    assert_allclose(predict_linear_spectrum(data, spectra=[calibrated | {"normalise_windows": True}]), 1.1 * CENTRES)


@pytest.mark.parametrize("edges", [LINEAR_EDGES, LOG_EDGES, np.arange(2, 700, 4), np.arange(0, 769, 128)])
def test_common_centre_conventions_match_their_windows(edges):
    low, high, top_hats = edges[:-1], edges[1:], build_top_hats(edges)
    centres = [
        (low + high - 1) / 2,
        (low + high) // 2,
        np.sqrt(low.clip(2) * high),
        top_hats @ ELL**2 / (top_hats @ ELL),
    ]
    for window in top_hats, top_hats * (2 * ELL + 1), top_hats / (ELL + 10), build_namaster_windows(edges):
        for ell in centres:
            for band_slice in slice(None), slice(-4, None), slice(1):
                assert find_window_mismatch(BandPowers(("g", "g"), ell[band_slice], ELL, window[band_slice])) is None


@pytest.mark.parametrize("offset", [2, 20])
def test_offset_is_detected_in_logarithmic_bands(offset):
    ell = np.sqrt((LOG_EDGES[:-1] - 0.5) * (LOG_EDGES[1:] - 0.5))
    window = build_top_hats(LOG_EDGES)[:, offset:]
    assert find_window_mismatch(BandPowers(("g", "g"), ell, np.arange(window.shape[1]), window))


def test_published_windows_match_until_offset(shared):
    names = "cosmotheka_linear_halofit_5x2pt.fits.gz", "soliket_des_s-act_kappa.toy-sim.sacc.fits"
    datasets = [read_dataset(shared / "sacc_files" / name, {}) for name in names]
    for dataset in [*datasets, DESI_LRG_PLANCK.read(shared / "desi_lrg_planck")]:
        for spectrum in dataset.spectra:
            assert find_window_mismatch(spectrum) is None
            assert find_window_mismatch(replace(spectrum, ell=spectrum.ell + 2))
    firecrown = read_dataset(shared / "sacc_files" / "firecrown_bug_398.sacc.gz", {})
    assert not any(map(find_window_mismatch, firecrown.spectra))
