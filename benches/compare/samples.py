"""What was measured, as it is saved, and the tables that are made from it."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from libraries import PEERS, TWILL, Failure

LABEL_WIDTH = 24
ORDER = [*PEERS, TWILL]


@dataclass
class Samples:
    """Each library's figures under each key, in the order in which they were taken."""

    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Samples":
        try:
            saved = json.loads(path.read_text())
            figures = {
                name: {key: [float(value) for value in values] for key, values in keys.items()}
                for name, keys in saved.items()
            }
        except (ValueError, TypeError, AttributeError) as error:
            raise Failure(f"{path} was not written by --json: {error}") from error
        return Samples(figures)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.figures, indent=1))

    def add(self, name: str, key: str, value: float) -> None:
        self.figures.setdefault(name, {}).setdefault(key, []).append(value)

    def of(self, name: str, key: str) -> list[float]:
        return self.figures.get(name, {}).get(key, [])

    def keys(self, prefix: str = "") -> list[str]:
        every = (key for keys in self.figures.values() for key in keys)
        return list(dict.fromkeys(key for key in every if key.startswith(prefix)))

    def names(self, keys: list[str]) -> list[str]:
        """Those that have a figure for any of the keys, Twill last."""
        names = (name for name in self.figures if any(self.of(name, key) for key in keys))
        return sorted(names, key=lambda name: ORDER.index(name) if name in ORDER else -1)

    def median(self, name: str, key: str) -> float | None:
        return median(self.of(name, key))

    def lead(self, key: str) -> float | None:
        """The closest peer's figure over Twill's, as a median of round-by-round ratios."""
        leads = []
        for peer in PEERS:
            rounds = zip(self.of(TWILL, key), self.of(peer, key), strict=False)
            if (lead := median(theirs / ours for ours, theirs in rounds if ours > 0)) is not None:
                leads.append(lead)
        return min(leads, default=None)

    def print_table(self, title: str, keys: list[str], leads: bool = True) -> None:
        """A line for each key, named by its last part. With leads, lower must be better."""
        names = self.names(keys)
        print_heading(title, names + ["ahead"] * leads)
        for key in keys:
            lead = self.lead(key) if leads else None
            cells = [self.median(name, key) for name in names]
            print_line(key.rpartition("/")[2], cells, f"{lead:10.2f}x" if lead else "")

    def print_summary(self, keys: list[str]) -> None:
        leads = {key.rpartition("/")[2]: lead for key in keys if (lead := self.lead(key))}
        if len(leads) > 1:
            least = min(leads, key=leads.__getitem__)
            mean = statistics.geometric_mean(leads.values())
            print(f"ahead: geometric mean {mean:.2f}x, least {leads[least]:.2f}x at {least}")


def median(values: Iterable[float]) -> float | None:
    known = [value for value in values if math.isfinite(value)]
    return statistics.median(known) if known else None


def print_heading(title: str, columns: list[str]) -> None:
    print(f"\n{title}\n{'':{LABEL_WIDTH}}" + "".join(f"{column:>11}" for column in columns))


def print_line(label: str, cells: list[float | None], end: str = "") -> None:
    texts = ("-" if cell is None else f"{cell:.{3 if cell < 100 else 0}f}" for cell in cells)
    print(f"{label:{LABEL_WIDTH}}" + "".join(f"{text:>11}" for text in texts) + end)
