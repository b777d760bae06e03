"""Whole prebuilt applications: wall time and time in MPI, with a check that the results agree."""

import math
import re
import statistics
import subprocess
import time
from functools import cache
from pathlib import Path

from libraries import HERE, Failure, Library, compile_c
from samples import Samples

FOLDER = HERE / "applications"
RANKS = (2, 8)
NAMES = ("lammps", "petsc", "fft")
FIGURES = {"wall": "seconds from launch to exit", "mpi": "seconds in MPI, as the ranks' mean"}


@cache
def installed(build: str) -> Path:
    return Path(subprocess.check_output([FOLDER / "install", build], text=True).strip())


def program(name: str, root: Path) -> list[str]:
    if name != "lammps":
        return [f"{root}/bin/python", f"{FOLDER}/{'poisson' if name == 'petsc' else name}.py"]
    wheel = next(root.glob("lib/python*/site-packages/lammps/lmp"), None)
    return [str(wheel or root / "bin/lmp"), "-in", f"{FOLDER}/melt.in", "-log", "none", "-nocite"]


def command(library: Library, name: str) -> list[str]:
    preload = library.mpich_abi()
    build = "openmpi" if preload is None else "mpich"
    root, flags = installed(build), ["-shared", "-fPIC"] + ["-DLARGE_COUNTS"] * (build == "mpich")
    timer = compile_c("applications/mpi_time.c", library.scratch / f"time-{build}.so", *flags)
    threads = ["env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]
    return [*threads, *library.preloading(timer, *preload or []), *program(name, root)]


def measure(libraries: list[Library], samples: Samples) -> None:
    for name in NAMES:
        results: list[float] = []
        for ranks in RANKS:
            for library in libraries:
                row, words = f"{name}-{ranks}", command(library, name)
                began = time.monotonic()
                if (output := library.run(row, ranks, *words)) is None:
                    continue
                wall = time.monotonic() - began
                result = re.search(r"^result (\S+)", output, re.M)
                times = [float(it) for it in re.findall(r"^in MPI (\S+)", output, re.M)]
                if not result or len(times) != ranks:
                    library.give_up(row)
                    continue
                results.append(float(result[1]))
                if not math.isclose(results[-1], results[0], rel_tol=1e-6):
                    raise Failure(f"{row} gives {results[-1]} on {library.name}, not {results[0]}")
                samples.add(library.name, f"applications/wall/{row}", wall)
                samples.add(library.name, f"applications/mpi/{row}", statistics.mean(times))


def report(samples: Samples) -> None:
    for figure, meaning in FIGURES.items():
        if keys := samples.keys(f"applications/{figure}/"):
            samples.print_table(f"Applications, each with its number of ranks: {meaning}", keys)
            samples.print_summary(keys)
