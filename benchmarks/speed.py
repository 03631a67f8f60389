"""Print the table of docs/validation/speed.md, with the reference codes timed in the same run (about 20 minutes).

    python benchmarks/speed.py [SECTION ...]

It needs Linux, an idle machine, and the public data in ../shared/data or $HEFT_DATA.
"""

import os
import subprocess
import sys
from typing import NamedTuple

import click


class Section(NamedTuple):
    module: str  # defines the generator time_<section name>
    core_count: int


SECTIONS = {
    "real_data": Section("speed_steps", 1),
    "forecasts": Section("speed_steps", 1),
    "projections": Section("speed_steps", 1),
    "emulator": Section("speed_steps", 1),
    "chains": Section("speed_commands", 2),
    "montepython": Section("speed_commands", 2),
    "commands": Section("speed_commands", 2),
    "simulation": Section("speed_meshes", 2),
    "bispectrum": Section("speed_meshes", 2),
}


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
def main(sections):
    print("| Work | heft_likelihoods | Reference | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for name in sections or SECTIONS:
        module, core_count = SECTIONS[name]
        # One process per section, since libraries size their thread pools at import.
        cpu_list = ",".join(map(str, sorted(os.sched_getaffinity(0))[-core_count:]))
        program = f"import {module}\nfor row in {module}.time_{name}(): print(row, flush=True)"
        paths = os.pathsep.join([sys.path[0], os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {
            "PYTHONPATH": paths,
            "OMP_NUM_THREADS": str(core_count),
            "OPENBLAS_NUM_THREADS": str(core_count),
        }
        subprocess.run(["taskset", "-c", cpu_list, sys.executable, "-c", program], env=environment, check=True)


if __name__ == "__main__":
    main()
