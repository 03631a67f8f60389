"""A fake of the parts of MontePython 3.6's `Data` that an exported likelihood uses."""

from types import SimpleNamespace

from heft_likelihoods.plugins.montepython.likelihood import MontePythonRun


def parse_param_file(text):
    """Parse a parameter file into the attributes of MontePython's `Data` that the likelihood uses."""
    data = SimpleNamespace(parameters={}, cosmo_arguments={}, lkl={}, boundary_loglike=-1e30)
    exec(text, {"data": data})
    data.mcmc_parameters = {
        name: {
            "initial": row[:4],
            "current": row[0],
            "scale": row[4],
            "role": row[5],
            "status": "varying" if row[3] else "fixed",
        }
        for name, row in data.parameters.items()
    }
    data.get_mcmc_parameters = lambda attributes: [
        name for name, entry in data.mcmc_parameters.items() if set(attributes) <= {entry["role"], entry["status"]}
    ]
    return data


def start_export(likelihood_directory, param_text, chain_directory, checksum=None):
    """Return the exported likelihood as its generated class constructs it, and the fake `Data`."""
    data = parse_param_file(param_text)
    checksum = checksum or (likelihood_directory / f"{likelihood_directory.name}.data").read_text().split("'")[1]
    return MontePythonRun(str(likelihood_directory), checksum, data, str(chain_directory)), data


def evaluate_point(likelihood, data, point, cosmo=None):
    """Set the parameters in `point`, and return the likelihood's value."""
    for name, value in point.items():
        data.mcmc_parameters[name]["current"] = value / data.mcmc_parameters[name]["scale"]
    return likelihood.loglkl(cosmo, data)
