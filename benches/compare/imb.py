"""Intel's own build of IMB-MPI1, at every size, on the libraries that have MPICH's ABI."""

from itertools import product

from libraries import Failure, Library, compile_c, peers_folder
from samples import Samples

# The column that holds each one's time: the slowest rank's, where there is a choice.
BENCHMARKS = {"PingPong": "t[usec]", "Sendrecv": "t_max[usec]", "Allreduce": "t_max[usec]"}
BUFFERS = {"imb": "MPI_Alloc_mem", "imb-malloc": "malloc"}


def times(output: str, column: str) -> dict[int, float]:
    """Microseconds by bytes. No bytes is left out, since an empty reduction is only a return."""
    found: dict[int, float] = {}
    heading: list[str] = []
    for words in map(str.split, output.splitlines()):
        if words[:1] == ["#bytes"]:
            heading = words
        elif column in heading and len(words) == len(heading) and words[0].isdigit():
            found[int(words[0])] = float(words[heading.index(column)])
    found.pop(0, None)
    return found


def measure(libraries: list[Library], samples: Samples, ranks: int, part: str) -> None:
    program = f"{peers_folder()}/impi/bin/IMB-MPI1"
    for library in libraries:
        if (preload := library.mpich_abi()) is None:
            continue
        if part == "imb-malloc":
            shim = library.scratch / "alloc_mem.so"
            preload.insert(0, compile_c("alloc_mem.c", shim, "-shared", "-fPIC"))
        command = [*library.preloading(*preload), program, "-npmin", str(ranks), *BENCHMARKS]
        if (output := library.run(part, ranks, *command)) is None:
            continue
        for benchmark, column in BENCHMARKS.items():
            section = output.partition(f"# Benchmarking {benchmark}")[2]
            if not (found := times(section.partition("# Benchmarking")[0], column)):
                raise Failure(f"IMB-MPI1 {benchmark} printed no {column} on {library.name}")
            for size, time in found.items():
                samples.add(library.name, f"{part}/{benchmark}/{size}", time)


def report(samples: Samples) -> None:
    for (part, source), benchmark in product(BUFFERS.items(), BENCHMARKS):
        if keys := samples.keys(f"{part}/{benchmark}/"):
            title = f"IMB-MPI1 {benchmark} on {source}: microseconds (to 0.01), by bytes"
            samples.print_table(title, keys)
            samples.print_summary(keys)
