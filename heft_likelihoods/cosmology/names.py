"""The names that CLASS and MontePython give to the cosmological parameters of Cobaya and CAMB."""

STANDARD_NAMES = {
    "Omega_m": "omegam",
    "Omega_b": "omegab",
    "omega_b": "ombh2",
    "omega_cdm": "omch2",
    "A_s": "As",
    "n_s": "ns",
    "w0_fld": "w",
    "wa_fld": "wa",
    "sigma_8": "sigma8",
    "S_8": "S8",
    "Omega_k": "omk",
    "omegak": "omk",
    "N_eff": "nnu",
    "Neff": "nnu",
    "T_cmb": "TCMB",
    "alpha_s": "nrun",
    "beta_s": "nrunrun",
}
"""Each alias, and the standard name of the parameter with the same value."""


def get_standard_name(name: str) -> str:
    """Return the standard name of an alias, and any other `name` unchanged."""
    return STANDARD_NAMES.get(name, name)


def list_aliases(standard_name: str) -> list[str]:
    """Return `standard_name` and its aliases."""
    return [standard_name, *(alias for alias, name in STANDARD_NAMES.items() if name == standard_name)]
