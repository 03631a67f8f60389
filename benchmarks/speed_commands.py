"""Rows of the speed table that time whole commands, each in a new process with an empty compilation cache."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from getdist import loadMCSamples
from timing import DATA, ROOT, Row, create_workspace, load_example, measure_command, write_run

from heft_likelihoods.inference.samplers.convergence import compute_diagnostics


class ChainCase(NamedTuple):
    title: str
    info: dict
    core_count: int
    max_seconds: float | None = None
    min_sample_size: float | None = None


class CommandCase(NamedTuple):
    title: str
    arguments: str
    max_seconds: float | None = None


def time_chain(info, core_count):
    """Return a run's wall time to convergence in seconds, and its effective sample size of S8 after burn-in."""
    with create_workspace() as directory:
        seconds = measure_command(
            "cobaya-run", write_run(directory / "run.yaml", info), "-o", directory / "c", core_count=core_count
        ).seconds
        burn_in = 0.2 if "mcmc" in info["sampler"] else 0
        samples = loadMCSamples(str(directory / "c"), no_cache=True, settings={"ignore_rows": burn_in})
    s8_chains = np.split(samples["S8"], samples.chain_offsets[1:-1]) if samples.chain_offsets is not None else []
    s8_chains = s8_chains if len(s8_chains) > 1 else [samples["S8"].repeat(samples.weights.astype(int))]
    return seconds, compute_diagnostics(np.array(s8_chains)[..., None])[1][0]


def time_chains():
    desi, shear = load_example("desi_lrg_planck"), load_example("desy1_shear_analytic")
    transport, mcmc = {"sampler": desi["sampler"]}, {"sampler": {"mcmc": {"Rminus1_stop": 0.02}}}
    sampled_shear, lsst = load_example("desy1_shear_sampled"), load_example("lsst_y1_3x2pt")
    for case in [
        ChainCase("DESI LRG × Planck, `Transport`, two cores", desi, 2, max_seconds=60, min_sample_size=1000),
        ChainCase("The same on one core", desi, 1, max_seconds=180),
        ChainCase("DES-Y1 shear, `Transport`, one core", shear | transport, 1, max_seconds=60),
        ChainCase("The same by Cobaya's `mcmc`", shear | mcmc, 1, max_seconds=60),
        ChainCase(
            "The same with 160 sampled n(z) amplitudes, `NUTS`", sampled_shear, 1, max_seconds=900, min_sample_size=400
        ),
        ChainCase("LSST-Y1 3×2pt, 29 parameters, `Transport`, two cores", lsst | transport, 2),
    ]:
        seconds, effective_sample_size = time_chain(case.info, case.core_count)
        yield Row(f"**{case.title}**: a converged run", seconds, "s", case.max_seconds)
        yield Row("Its effective samples of S8", effective_sample_size, "", min_value=case.min_sample_size)


def time_commands():
    sacc_path, flows_path = DATA / "sacc_files" / "firecrown_srd_v1.fits", "flows.npz"
    yield Row("`heft --help`", min(measure_command("heft", "--help").seconds for _ in range(3)), "s", 0.3)
    with create_workspace() as directory:
        shutil.copytree(ROOT / "yaml", directory / "yaml")
        write_run(directory / "desi.yaml", load_example("desi_lrg_planck"))
        (directory / "secret").write_text("a passphrase for timing")
        np.save(directory / "points.npy", np.random.default_rng(0).uniform(0, 1000, (300_000, 3)))
        measure_command("cobaya-run", "desi.yaml", "-o", "c", core_count=2, cwd=directory)
        quijote = DATA / "quijote_hod_pk" / "bias_lhc_hod_data.hdf5"
        for case in [
            CommandCase("`heft predict`, DESI", "predict desi.yaml -o mock.sacc"),
            CommandCase("`heft fit`, DESI, with 8 restarts", "fit desi.yaml -o best.yaml"),
            CommandCase("`heft blind`, DESI", "blind desi.yaml -o blind.sacc --passphrase-file secret"),
            CommandCase("`heft compare`, that chain", "compare c --params omegam,sigma8,S8 -o c.png"),
            CommandCase("`heft init`, Firecrown's LSST file", f"init {sacc_path} -o init.yaml"),
            CommandCase("`heft debias`, SKA2", "debias yaml/ska2.yaml -o alpha.npz"),
            CommandCase("`heft budget count`, tier 1", "budget count --tier 1", max_seconds=60),
            CommandCase("The same with `--recipe paper`", "budget count --tier 1 --recipe paper", max_seconds=60),
            CommandCase("`heft budget design`, 200 points", "budget design 200 -o design.txt"),
            CommandCase("`heft budget box`", "budget box"),
            CommandCase("`heft budget systematics`", "budget systematics --survey lsst-lrg"),
            CommandCase(
                "`heft bispectrum`, a box to k = 0.2",
                "bispectrum points.npy --box 1000 --kmax 0.2 --dk 0.02 -o b.npz",
            ),
            CommandCase(
                "`heft sbi train`, 400 Quijote spectra",
                f"sbi train {quijote} --params theta[:5] --summaries p0,p2 -o {flows_path}",
            ),
        ]:
            with create_workspace():
                usage = measure_command("heft", *case.arguments.split(), core_count=2, cwd=directory)
                yield Row(case.title, usage.seconds, "s", case.max_seconds)


def time_montepython():
    """Time MontePython. It is skipped unless MONTEPYTHON_PATH names a source tree with a default.conf."""
    if not (source := os.environ.get("MONTEPYTHON_PATH")):
        return
    with create_workspace() as directory:
        source_copy = Path(shutil.copytree(source, directory / "tree", ignore=shutil.ignore_patterns("data", ".git")))
        write_run(directory / "desi.yaml", load_example("desi_lrg_planck"))
        export = measure_command(
            "heft", "montepython", "desi.yaml", "--install", source_copy, "--name", "desi", core_count=2, cwd=directory
        )
        yield Row("`heft montepython`, DESI", export.seconds, "s")
        command = export.output.splitlines()[-1].split()
        measure_command(*command, "-N", 10, "--silent", cwd=directory)
        short_seconds, long_seconds = (
            measure_command(*command, "-N", step_count, "--silent", cwd=directory).seconds
            for step_count in (10, 20_010)
        )
        yield Row("MontePython, DESI: a second start", short_seconds, "s")
        yield Row("One step of its chain", (long_seconds - short_seconds) / 20, "ms")
