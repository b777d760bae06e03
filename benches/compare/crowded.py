"""Rows of yardstick.c on two ranks, while a busy loop competes for every processor."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import rows
from libraries import Library, processors
from samples import Samples

ROWS = ["pingpong-8", "pingpong-64K", "allreduce-8", "allreduce-4K"]
# Several time slices.
BATCH_MS = 30


@contextmanager
def busy_loops() -> Iterator[None]:
    # Each ends by itself if this script is killed.
    script = f"while kill -0 {os.getpid()}; do :; done"
    with ExitStack() as stack:
        for cpu in processors():
            loop = stack.enter_context(subprocess.Popen(["sh", "-c", script]))
            stack.callback(loop.kill)
            os.sched_setaffinity(loop.pid, {cpu})
        yield


def measure(libraries: list[Library], samples: Samples) -> None:
    for library in libraries:
        library.build("yardstick.c")
    with busy_loops():
        for library in libraries:
            for row, time in rows.run(library, [rows.named(name) for name in ROWS], 2, BATCH_MS):
                samples.add(library.name, f"crowded/{row.name}", time)


def report(samples: Samples) -> None:
    if keys := samples.keys("crowded/"):
        samples.print_table("Microseconds for one operation, beside busy loops", keys)
