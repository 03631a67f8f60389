"""Public data sets: their pinned sources, download and readers."""

import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import hash_file
from heft_likelihoods.data.dataset import Dataset, RedshiftPrior
from heft_likelihoods.data.dataset_builder import assemble_dataset, build_unbinned_spectrum
from heft_likelihoods.data.redshift_priors import compute_covariance_root
from heft_likelihoods.data.sacc.kinds import KIND_BY_QUANTITY
from heft_likelihoods.data.text_tables.dataset import read_plain_tables
from heft_likelihoods.data.text_tables.files import get_file_signature
from heft_likelihoods.data.text_tables.readers import build_redshift_tracer
from heft_likelihoods.tracers.kinds import Kind
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES

__all__ = ["DESI_LRG_PLANCK", "DES_Y1_SHEAR", "PublicData", "des_height_priors", "desi_shot_noise"]

GITHUB_RAW_URL = "https://raw.githubusercontent.com"
_DOWNLOAD_TIMEOUT_SECONDS = 60
_DOWNLOAD_CHUNK_BYTES = 2**16
_DESI_SAMPLE_NUMBERS = range(1, 5)


@dataclass(frozen=True, eq=False)
class PublicData:
    """A data set whose files are pinned to a commit of a GitHub repository."""

    name: str
    kinds: Mapping[str, Kind]
    read: Callable[[str | Path], Dataset]  # takes the local directory of the files
    repository: str
    commit: str
    remote_directory: str
    sha256: Mapping[str, str]  # by file path, relative to the local directory
    remote_subdirectories: Mapping[str, str] = field(default_factory=dict)  # by local subdirectory name

    def get_url(self, file: str, base_url: str = GITHUB_RAW_URL) -> str:
        """Return the URL of the file whose local relative path is `file`."""
        path = "/".join(self.remote_subdirectories.get(part, part) for part in file.split("/"))
        return f"{base_url.rstrip('/')}/{self.repository}/{self.commit}/{self.remote_directory}/{path}"

    def is_installed(self, directory: str | Path) -> bool:
        """Return whether `directory` contains every file with its pinned SHA-256."""
        return not self._find_missing_files(directory)

    def download_files(self, directory: str | Path, base_url: str = GITHUB_RAW_URL, progress: bool = True) -> None:
        """Download the missing or corrupt files. A file is created only after its checksum is verified.

        Args:
            directory: The local directory of the files.
            base_url: The server of the repository's raw files.
            progress: Whether to show progress bars on a terminal.
        """
        import pooch

        downloader = pooch.HTTPDownloader(
            progressbar=progress and sys.stderr.isatty(),
            chunk_size=_DOWNLOAD_CHUNK_BYTES,
            timeout=_DOWNLOAD_TIMEOUT_SECONDS,
        )
        for file in self._find_missing_files(directory):
            url, path = self.get_url(file, base_url), Path(directory, file).expanduser()
            try:
                pooch.retrieve(url, f"sha256:{self.sha256[file]}", path.name, path.parent, downloader=downloader)
                path.chmod(path.parent.stat().st_mode & 0o666)  # pooch's mode 0600 breaks shared installations
            except (OSError, ValueError) as error:  # pooch raises ValueError for a checksum mismatch
                cause = "its SHA-256 checksum is wrong" if type(error) is ValueError else error
                raise InputError(
                    f"{url}: can't be downloaded to {directory}: {cause}. Run this again to resume from that file."
                ) from None

    def _find_missing_files(self, directory: str | Path) -> list[str]:
        """Return the files that are absent from `directory` or fail their checksum."""
        paths = {file: Path(directory, file) for file in self.sha256}
        return [file for file, path in paths.items() if not path.is_file() or hash_file(path) != self.sha256[file]]


def desi_shot_noise(directory: str | Path) -> dict[str, float]:
    """Read the shot noise that White et al. 2022 estimate for each LRG sample, and that the data include.

    Args:
        directory: The local directory of `DESI_LRG_PLANCK`.

    Returns:
        The shot noise in steradians, by tracer name.
    """
    shot_noise = {}
    for sample_number in _DESI_SAMPLE_NUMBERS:
        path = get_file_signature(Path(directory, f"lrg_s0{sample_number}_cls.txt")).path
        if not (match := re.search(rb"SN=(\d\.\d+e[+-]\d+)", path.read_bytes())):
            raise InputError(f"{path}: its header lacks the shot noise, 'SN=…'.")
        shot_noise[f"lrg{sample_number}"] = float(match[1])
    return shot_noise


def des_height_priors(directory: str | Path, diagonal: bool = False) -> tuple[RedshiftPrior, ...]:
    """Read the prior on the 40 n(z) bin amplitudes of each DES-Y1 source bin.

    Args:
        directory: The local directory of `DES_Y1_SHEAR`.
        diagonal: Whether to use only the variances, as Ruiz-Zapatero et al. 2023 do.
    """
    priors = []
    for index, name in enumerate(DES_Y1_SHEAR.kinds):
        path = Path(directory, "nz40", f"nz_DESwl__{index}.npz")
        covariance = _load_arrays(path)["cov"]
        root = compute_covariance_root(np.diag(covariance.diagonal()) if diagonal else covariance, str(path))
        priors.append(RedshiftPrior(BIN_AMPLITUDES.name, (name,), np.zeros(len(root)), root))
    return tuple(priors)


def read_limberjack(stem: Path, names: Mapping[str, str], source: str) -> Dataset:
    """Return the data in LimberJack.jl's pair of files `stem`_meta.npz and `stem`_files.npz, with tracers renamed."""
    metadata, arrays = _load_arrays(Path(f"{stem}_meta.npz")), _load_arrays(Path(f"{stem}_files.npz"))
    tracers = {}
    for stored_name, quantity in zip(metadata["names"], metadata["types"], strict=True):
        z, nz = arrays[f"nz_{stored_name}"]
        tracers[names[stored_name]] = build_redshift_tracer(
            KIND_BY_QUANTITY[quantity], z, nz, f"{source}: {stored_name}"
        )
    spectra = [build_unbinned_spectrum((names[a], names[b]), arrays[f"ls_{a}_{b}"]) for a, b in metadata["pairs"]]
    return assemble_dataset(source, tracers, spectra, metadata["cls"], metadata["cov"])


def _read_des_shear(directory: str | Path) -> Dataset:
    names = {f"DESwl__{index}": name for index, name in enumerate(DES_Y1_SHEAR.kinds)}
    return read_limberjack(Path(directory, "wlwl_Nzs_40"), names, DES_Y1_SHEAR.name)


def _read_desi_lrg(directory: str | Path) -> Dataset:
    tracers: dict[str, dict] = {}
    spectra = []
    for sample_number in _DESI_SAMPLE_NUMBERS:
        name, stem = f"lrg{sample_number}", Path(directory, f"lrg_s0{sample_number}")
        tracers[name] = {"nz": f"{stem}_dndz.txt"}
        for other_name, column, window in (name, 1, f"{stem}_wla.txt"), ("kappa", 2, f"{stem}_wlx.txt"):
            spectra.append(
                {"tracers": [name, other_name], "file": f"{stem}_cls.txt", "column": column, "window": window}
            )
    covariance = Path(directory, "lrg_multi_cov.txt-namaster")
    description = {"tracers": {**tracers, "kappa": {}}, "spectra": spectra, "covariance": covariance}
    return read_plain_tables(description, DESI_LRG_PLANCK.kinds, DESI_LRG_PLANCK.name)


def _load_arrays(path: Path) -> dict[str, NDArray]:
    try:
        with np.load(get_file_signature(path).path) as archive:
            return dict(archive)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: not a complete .npz file. Download it again.") from None


DESI_LRG_PLANCK = PublicData(
    name="DESI LRG x Planck",
    kinds={"lrg1": "galaxies", "lrg2": "galaxies", "lrg3": "galaxies", "lrg4": "galaxies", "kappa": "cmb_lensing"},
    read=_read_desi_lrg,
    repository="NoahSailer/MaPar",
    commit="6d16dfcf0b08f5278516ee2f7efa63e5f4fbf7d3",
    remote_directory="data/White21_data",
    sha256={
        "lrg_multi_cov.txt-namaster": "a9071a5ec233ef4297edbc5bfcc135ea5d0da48de8f720d599cb4cddb28874a7",
        "lrg_s01_cls.txt": "30e86ddb4ffb3fde9d656be0bc4e55a0ba7972f749bc441f582501e1cd266f1a",
        "lrg_s01_dndz.txt": "f50910b3d7dc8506937cc97b01ea3aa159a6792cd0dfa9d4f269cb97f64c2dfe",
        "lrg_s01_wla.txt": "9f845303201469ca4527bd8f67354967715f8102e6b7bff255bd97c6602a6054",
        "lrg_s01_wlx.txt": "240995e83c2911e56d6735ba911e75c2028cd9eff5e229f691d73cd04384a9a5",
        "lrg_s02_cls.txt": "098cd87f2be6140df8128dfab34dc23e71e1797207bf09a70b778be391af58c3",
        "lrg_s02_dndz.txt": "9b427a67390f6745ffbbb85058d9cb4e5d26101ed0beec398c55dc30735501c7",
        "lrg_s02_wla.txt": "1e693a59a83c14f331f685c8afb6a97efcd477e80c1f0360040eb08255fa9824",
        "lrg_s02_wlx.txt": "ab4ba5a82ec0eb869b8e5ebeed2b5314cae40f51fcfdfc5b109ddbbb7f1b4d5d",
        "lrg_s03_cls.txt": "a9f2f274f79465efd0c3cc999e5313eb0f10205bea18cbd6585339cf4e59539d",
        "lrg_s03_dndz.txt": "169e61917d2e7afe5f27c867fd180ef1ab6a5707143d5fc8275ad7010dbaf0f3",
        "lrg_s03_wla.txt": "3fe275ddbbcd879aa4e28af2fd610d3f70b3f675f3b0f9b4941f6069220c50d5",
        "lrg_s03_wlx.txt": "3ee1055eea2ea68c31aec9c0887722abe998db6a96f73df764b0e406b1e122c1",
        "lrg_s04_cls.txt": "4c72a58351973144c7318deedacbb5a6861faa7bdbb2d51cfcc011caf1f02799",
        "lrg_s04_dndz.txt": "b117bdc33e52129174b5948536aa8e4fcdd6170e5857b9b4a81548c18aa3d69b",
        "lrg_s04_wla.txt": "e0c061af1693ce653742d915648059272d69574534ede5183c4ecf92979598b1",
        "lrg_s04_wlx.txt": "dbbd5ae45e430ccff66d111d8f65bf77ca934d8d307a99371abba579192099f6",
    },
)
"""DESI luminous red galaxies and Planck PR3 lensing: White et al. 2022, arXiv:2111.09898."""

DES_Y1_SHEAR = PublicData(
    name="DES-Y1 shear",
    kinds={"src0": "shear", "src1": "shear", "src2": "shear", "src3": "shear"},
    read=_read_des_shear,
    repository="damonge/LimberJack.jl",
    commit="76a175bab5db7f1ccd1b5087270626e14f8d04ec",
    remote_directory="data/DESY1",
    sha256={
        "nz40/nz_DESwl__0.npz": "5478c2ce111dd92a20a9889f97dde9d6b7b90193a98686b500f7198cdd5c1518",
        "nz40/nz_DESwl__1.npz": "76cbe03cbc555b0f044d4159f5047f6327533aeb924bd6d278fd5893bfe59758",
        "nz40/nz_DESwl__2.npz": "4008761e53229e93d00e1212a4e998e9603cc0b24bc01c678063d64795b19de6",
        "nz40/nz_DESwl__3.npz": "6ce49a504aeceeb124cb2b4f13c95b3a718a68eeaf4168dfe74c0e10ef361bed",
        "wlwl_Nzs_40_files.npz": "86e2cf162b41f3e501d35b7535f9d127a814de5fa5efa87fbea09ff111a5f391",
        "wlwl_Nzs_40_meta.npz": "32c62b8419e092b1ea775f53a6ee76c556ea18de71e454e55d82fbed467ef69b",
    },
    remote_subdirectories={"nz40": "binned_40_nzs"},
)
"""DES-Y1 cosmic shear as measured by Nicola et al. 2021, with the n(z) of Ruiz-Zapatero et al. 2023."""
