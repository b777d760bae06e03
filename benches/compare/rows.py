"""The rows of yardstick.c and habits.c, beside the bare hardware of floor.c."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

from libraries import HERE, TWILL, Failure, Library, compile_c, execute
from samples import Samples, median

TITLES = {"yardstick": "what microbenchmarks do", "habits": "what applications do"}
# Each program's rows, and whether each runs at other sizes too.
TABLES = {
    program: {
        name: sizes != "NULL"
        for name, sizes in re.findall(
            r'^    \{"([\w-]+)",.* (\S+)\},$', (HERE / f"{program}.c").read_text(), re.MULTILINE
        )
    }
    for program in TITLES
}
SETS = {program: list(table) for program, table in TABLES.items()}
UNITS = {"M": 1 << 20, "K": 1 << 10, "": 1}
ROWS_IN_A_JOB = 50
# From this size on, a row has a bare copy or sum beside it.
LONG = 32 << 10
# A cliff: from one size to the next, the time grows this much faster than the size, or falls by it.
CLIFF = 1.3


@dataclass(frozen=True)
class Row:
    program: str
    name: str
    tcp: bool = False

    @property
    def table(self) -> str:
        return f"tcp:{self.program}" if self.tcp else self.program

    @property
    def key(self) -> str:
        return f"{self.table}/{self.name}"

    @property
    def family(self) -> str:
        return self.name.rpartition("-")[0]

    @property
    def bytes(self) -> int:
        """0 if its name has no size."""
        return bytes_of(self.name.rpartition("-")[2])


def bytes_of(word: str) -> int:
    size = re.fullmatch(r"([1-9]\d{0,9})([KM]?)", word)
    return int(size[1]) * UNITS[size[2]] if size else 0


def word_for(size: int) -> str:
    return next(f"{size // unit}{suffix}" for suffix, unit in UNITS.items() if size % unit == 0)


def named(word: str) -> Row:
    """The row that has this name, or else the first that runs at other sizes under it."""
    chosen, _, name = word.removeprefix("tcp:").rpartition(":")
    tcp = word.startswith("tcp:")
    candidates = [Row(program, name, tcp) for program in TABLES if chosen in ("", program)]
    for row in candidates:
        if name in TABLES[row.program]:
            return row
    for row in candidates:
        resizable = (Row(row.program, other) for other, can in TABLES[row.program].items() if can)
        if row.bytes and any(other.family == row.family for other in resizable):
            return row
    raise Failure(f"no {word}")


def expand(word: str) -> list[Row]:
    """One row, or for a range of sizes the powers of two in it and the sizes halfway between."""
    if not (sweep := re.fullmatch(r"(.+)-(\w+)\.\.(\w+)", word)):
        return [named(word)]
    low, high = bytes_of(sweep[2]), bytes_of(sweep[3])
    if not 0 < low <= high:
        raise Failure(f"no sizes from {sweep[2]} to {sweep[3]}")
    powers = [1 << bits for bits in range(32)]
    steps = {low, high, *powers, *(3 * power for power in powers if power >= 64)}
    first = named(f"{sweep[1]}-{sweep[2]}")
    sizes = sorted(size for size in steps if low <= size <= high)
    return [named(f"{first.table}:{first.family}-{word_for(size)}") for size in sizes]


def jobs(rows: list[Row], apart: bool = False) -> list[list[Row]]:
    """Rows share a job, since some peers take a second to start."""

    def kind(row: Row) -> object:
        # A job has one thread level, and deep queues leave a library's free lists in disorder.
        return row if apart else (row.table, row.name.endswith("-mt"), row.family == "deep")

    alike = [[row for row in rows if kind(row) == each] for each in dict.fromkeys(map(kind, rows))]
    return [
        some[at : at + ROWS_IN_A_JOB] for some in alike for at in range(0, len(some), ROWS_IN_A_JOB)
    ]


def times(output: str) -> dict[str, float]:
    return {name: float(time) for name, time in re.findall(r"^(\S+) (\d+\.\d+)$", output, re.M)}


def run(library: Library, job: list[Row], ranks: int, batch: int) -> Iterator[tuple[Row, float]]:
    """A row at which a peer fails is left out from then on, and a new job does the rest."""
    while job := [row for row in job if f"{row.key} {ranks}" not in library.failed]:
        command = [library.build(f"{job[0].program}.c"), str(batch), *(row.name for row in job)]
        found = times(library.launch(job[0].table, ranks, *command).output)
        yield from ((row, found[row.name]) for row in job if row.name in found)
        if job := [row for row in job if row.name not in found]:
            library.give_up(f"{job[0].key} {ranks}")


def measure_floor(scratch: Path, samples: Samples, job: list[Row]) -> None:
    floor = compile_c("floor.c", scratch / "floor", "-O3", "-march=native")
    for row in job:
        if row.bytes >= LONG or row.name == "pingpong-8":
            command = [floor, f"{row.table}/{row.family}", str(row.bytes)]
            for time in execute("floor", row.name, command, {}).output.split():
                samples.add("floor", row.key, float(time))


def measure(
    libraries: list[Library], samples: Samples, job: list[Row], ranks: int, batch: int
) -> None:
    for library in filter(None, map(Library.over_tcp, libraries)) if job[0].tcp else libraries:
        for row, time in run(library, job, ranks, batch):
            samples.add(library.name, row.key, time)
    # Right after Twill, which is the last, so that both are likely to find the cores in one place.
    if ranks == 2:
        measure_floor(libraries[0].scratch, samples, job)


def measured(samples: Samples) -> dict[str, list[Row]]:
    """The rows of each table, by its title."""
    tables = {}
    for tcp, (program, title) in product([False, True], TITLES.items()):
        keys = samples.keys(Row(program, "", tcp).key)
        if rows := [Row(program, key.partition("/")[2], tcp) for key in keys]:
            tables[f"{program}.c: {title}" + (", over TCP" if tcp else "")] = rows
    return tables


def notes(samples: Samples, before: Row, row: Row) -> Iterator[str]:
    if share := samples.over_twill("floor", row.key):
        yield f"{1 / share:.2f} of the floor"
    if before.family == row.family and before.bytes < row.bytes <= 2 * before.bytes:
        rounds = zip(samples.of(TWILL, before.key), samples.of(TWILL, row.key), strict=False)
        growth = median(now / then for then, now in rounds) or 1
        if not 1 / CLIFF < growth < CLIFF * row.bytes / before.bytes:
            yield f"CLIFF: {growth:.2f} times {before.name}"


def report(samples: Samples) -> None:
    for title, rows in measured(samples).items():
        pairs = pairwise([rows[0], *rows])
        noted = {row.key: ", ".join(notes(samples, before, row)) for before, row in pairs}
        samples.print_table(f"Microseconds for one operation of {title}", list(noted), notes=noted)
        samples.print_summary(list(noted))
