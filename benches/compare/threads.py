"""The message rate of two threads on separate communicators, against that of one."""

import statistics

from libraries import Library, processors
from samples import Samples

KINDS = {1: "one process, each thread to itself", 2: "two ranks, thread to thread"}


def measure(libraries: list[Library], samples: Samples) -> None:
    cpus = processors()[:4]
    for ranks, kind in KINDS.items():
        title = f"{kind}, {2 * ranks} threads on {min(len(cpus), 2 * ranks)} processors"
        for library in libraries:
            command = [library.build("threads.c"), *map(str, cpus)]
            output = library.run(kind, ranks, *command, threads=2) or ""
            lines = (line.split() for line in output.splitlines() if line.startswith("rates "))
            if not (rates := [(float(one), float(two)) for _, one, two in lines]):
                continue
            for label, values in {
                "one thread": [one for one, _ in rates],
                "two threads": [two for _, two in rates],
                "two over one": [two / one for one, two in rates],
            }.items():
                samples.add(library.name, f"threads/{title}/{label}", statistics.median(values))


def report(samples: Samples) -> None:
    for title in dict.fromkeys(key.split("/")[1] for key in samples.keys("threads/")):
        keys = samples.keys(f"threads/{title}/")
        samples.print_table(f"Millions of messages a second: {title}", keys, leads=False)
