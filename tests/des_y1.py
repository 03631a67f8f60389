"""The DES-Y1 3×2pt set, which only tests read."""

from heft_likelihoods.data.public import read_limberjack

TRACER_NAMES = {f"DESgc__{i}": f"lens{i}" for i in range(5)} | {f"DESwl__{i}": f"src{i}" for i in range(4)}


def read_3x2pt(shared):
    """Return the 475 noise-subtracted band powers of lens0…lens4 and src0…src3."""
    return read_limberjack(shared / "desy1_3x2pt" / "gcgc_gcwl_wlwl", TRACER_NAMES, "DES-Y1 3x2pt")
