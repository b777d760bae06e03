"""MPI-IO beside MPICH's ROMIO and Open MPI's OMPIO, in the folder for temporary files."""

from itertools import product

from libraries import TWILL, Library
from samples import Samples

PATTERNS = ["blocks", "subarray", "interleaved"]
COLLECTIVE = [f"{verb}-{pattern}" for pattern in PATTERNS for verb in ("write", "read")]
INDEPENDENT = [f"{row}-own" for row in COLLECTIVE if "blocks" not in row]
# The other peers have the same two implementations.
MEASURED = ["openmpi", "mpich", TWILL]
TABLES = {
    "io": "Milliseconds for 32 MiB of a file",
    "io-calls": "Its read and write system calls",
    "io-bytes": "The MiB that they moved",
}


def measure(libraries: list[Library], samples: Samples, rows: list[str]) -> None:
    for ranks, row, library in product([2, 8], rows, libraries):
        if library.name not in MEASURED:
            continue
        label = f"{row} {ranks}"
        output = library.run(label, ranks, library.build("files.c"), str(library.scratch), row)
        for words in map(str.split, (output or "").splitlines()):
            if words[:2] == ["io", "mpi"] or words[:2] == ["io", "floor"] and library.name == TWILL:
                name = library.name if words[1] == "mpi" else "floor"
                for table, figure in zip(TABLES, words[2:], strict=True):
                    samples.add(name, f"{table}/{label}", float(figure))


def report(samples: Samples) -> None:
    for is_independent, (table, title) in product([False, True], TABLES.items()):
        if keys := [key for key in samples.keys(f"{table}/") if ("-own" in key) == is_independent]:
            samples.print_table(title, keys, leads=table == "io")
            if table == "io":
                samples.print_summary(keys)
