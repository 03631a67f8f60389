"""Trained models of the basis spectra."""

from pathlib import Path

from heft_likelihoods.emulator.neural_emulator import Emulator

__all__ = ["BUILT_IN_PATH", "Emulator", "load_emulator"]

BUILT_IN_PATH = Path(__file__).with_name("built_in.npz")


def load_emulator(path: str | Path | None = None) -> Emulator:
    """Load an emulator of the basis spectra.

    Args:
        path: A file that `heft train` wrote, or None for the built-in emulator.
    """
    return Emulator.from_file(BUILT_IN_PATH if path is None else path)
