"""Run design → simulate → train → chain on the quick start's mock, which the built-in emulator generates.

python benchmarks/simulation_loop.py DIRECTORY

Completed stages in DIRECTORY are reused. Exits with 1 unless the chain recovers the mock's Ω_m and σ8 within 1σ.
"""

import subprocess
from pathlib import Path

import click
from getdist import loadMCSamples

import yaml

QUICKSTART = Path(__file__).parents[1] / "yaml" / "quickstart.yaml"
RANGES = (
    "--range omch2 0.085 0.155 --range As 1.2e-9 3.1e-9 "
    "--range H0 67.4 67.4 --range ombh2 0.0224 0.0224 --range ns 0.965 0.965"
)
STAGES = {
    "design.txt": f"heft budget design 6 --model lcdm {RANGES}",
    "suite.npz": "heft simulate design.txt --box 125 --particles 64 --z 0,0.5,1,2",
    "emulator.npz": f"heft train suite.npz {RANGES} --effort quick",
    "mock.sacc": "heft predict quickstart.yaml",
}


def run_chain(directory):
    """Run the quick start's chain on the mock with the trained emulator, and return its samples."""
    config = yaml.safe_load(QUICKSTART.read_text())
    config["theory"]["heft_likelihoods.HEFT"] = {"emulator": "emulator.npz"}
    config["likelihood"]["heft_likelihoods.AngularSpectra"] = {"data": "mock.sacc"}
    config["sampler"]["mcmc"]["seed"], config["output"] = 1, "trained"
    (directory / "run.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    subprocess.run(["cobaya-run", "run.yaml", "--resume"], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return loadMCSamples(str(directory / "trained"), no_cache=True, settings={"ignore_rows": 0.3})


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def main(directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / QUICKSTART.name).write_text(text := QUICKSTART.read_text())
    for output, command in STAGES.items():
        if not (directory / output).exists():
            subprocess.run([*command.split(), "-o", output], cwd=directory, check=True)
    fiducial = yaml.safe_load(text)["likelihood"]["heft_likelihoods.AngularSpectra"]["fiducial"]
    samples, pulls = run_chain(directory), []
    for name in "omegam", "sigma8":
        print(f"{name}: input {fiducial[name]}, chain {samples.mean(name):.4f} ± {samples.std(name):.4f}")
        pulls.append(abs(samples.mean(name) - fiducial[name]) / samples.std(name))
    raise SystemExit(int(max(pulls) > 1))


if __name__ == "__main__":
    main()
