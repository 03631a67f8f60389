import pytest
from cli_support import write_run
from cobaya.install import install_script
from loopback import read_pinned_files, serve_files
from runs import COSMOLOGY

import heft_likelihoods
from heft_likelihoods.data.public import PublicData
from heft_likelihoods.plugins.run import open_model


@pytest.mark.parametrize(
    ("name", "directory", "band_power_count"),
    [("DESILRGxPlanck", "desi_lrg_planck", 92), ("DESY1Shear", "desy1_shear", 240)],
)
def test_cobaya_install_downloads_files_once(shared, monkeypatch, tmp_path, name, directory, band_power_count):
    options = {"projection": "limber", "extrapolate": True}
    if name == "DESY1Shear":
        options["marginalise"] = {f"dz_src{index}": None for index in range(4)}
    run = {
        "theory": {"heft_likelihoods.HEFT": None},
        "likelihood": {f"heft_likelihoods.{name}": options},
        "params": COSMOLOGY,
        "packages_path": str(tmp_path / "packages"),
    }
    path = write_run(tmp_path / "run.yaml", run)
    monkeypatch.delenv("COBAYA_PACKAGES_PATH", raising=False)
    with pytest.raises(heft_likelihoods.InputError, match="cobaya-install"):
        open_model(path)

    with serve_files(monkeypatch) as server:
        server.files.update(read_pinned_files(shared, directory))
        original_url = PublicData.get_url
        monkeypatch.setattr(PublicData, "get_url", lambda self, file, _: original_url(self, file, server.url))
        for _ in range(2):
            install_script([str(path), "--no-set-global", "--no-progress-bars"])
    assert len(server.requests) == len(set(server.requests)) > 0
    (likelihood,) = open_model(path).likelihood.values()
    assert len(likelihood.term.data.values) == band_power_count


@pytest.mark.parametrize(
    "name", ["AngularSpectra", "Boltzmann", "DESILRGxPlanck", "DESY1Shear", "HEFT", "Halofit", "NUTS", "Transport"]
)
def test_each_component_has_bibtex(name):
    bibtex = getattr(heft_likelihoods, name).get_associated_file_content(".bibtex")
    assert bibtex.count("@") == bibtex.count("eprint") > 0
    assert bibtex.count("{") == bibtex.count("}")
