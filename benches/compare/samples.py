"""What was measured, as it is saved, and the tables that are made from it."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from libraries import PEERS, TWILL, Failure

LABEL_WIDTH = 24
ORDER = [*PEERS, "site", TWILL]


@dataclass
class Samples:
    """Each library's figures under each key, in the order in which they were taken."""

    processor: str
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Samples":
        try:
            saved = json.loads(path.read_text())
            figures = {
                name: {key: [float(value) for value in values] for key, values in keys.items()}
                for name, keys in saved["figures"].items()
            }
            return Samples(str(saved["processor"]), figures)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Failure(f"{path} was not written by --json: {error}") from error

    def save(self, path: Path) -> None:
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)

    def add(self, name: str, key: str, value: float) -> None:
        self.figures.setdefault(name, {}).setdefault(key, []).append(value)

    def of(self, name: str, key: str) -> list[float]:
        return self.figures.get(name, {}).get(key, [])

    def keys(self, prefix: str = "") -> list[str]:
        """In Twill's order, since the others may lack some."""
        every = (key for name in [TWILL, *self.figures] for key in self.figures.get(name, {}))
        return list(dict.fromkeys(key for key in every if key.startswith(prefix)))

    def names(self, keys: list[str]) -> list[str]:
        """Those that have a figure for any of the keys, Twill last."""
        names = (name for name in self.figures if any(self.of(name, key) for key in keys))
        return sorted(names, key=lambda name: ORDER.index(name) if name in ORDER else -1)

    def median(self, name: str, key: str) -> float | None:
        return median(self.of(name, key))

    def over_twill(self, name: str, key: str) -> float | None:
        """That one's figure over Twill's, as a median of round-by-round ratios."""
        rounds = zip(self.of(TWILL, key), self.of(name, key), strict=False)
        return median(theirs / ours for ours, theirs in rounds if ours > 0)

    def lead(self, key: str) -> float | None:
        """Over the closest peer."""
        return min(filter(None, (self.over_twill(peer, key) for peer in ORDER[:-1])), default=None)

    def print_table(
        self, title: str, keys: list[str], leads: bool = True, notes: dict[str, str] | None = None
    ) -> None:
        """A line for each key, named by its last part. With leads, lower must be better."""
        names = self.names(keys)
        print_heading(title, names + ["ahead"] * leads)
        for key in keys:
            lead = self.lead(key) if leads else None
            cells = [self.median(name, key) for name in names]
            end = f"{lead:10.2f}x" if lead else " " * 11
            end += f"  {(notes or {}).get(key, '')}"
            print_line(key.rpartition("/")[2], cells, end.rstrip())

    def print_summary(self, keys: list[str]) -> None:
        leads = {key.rpartition("/")[2]: lead for key in keys if (lead := self.lead(key))}
        if len(leads) > 1:
            least = min(leads, key=leads.__getitem__)
            mean = statistics.geometric_mean(leads.values())
            behind = sum(lead < 1 for lead in leads.values())
            print(
                f"ahead: geometric mean {mean:.2f}x, least {leads[least]:.2f}x at {least}, "
                f"behind in {behind} of {len(leads)}"
            )


def median(values: Iterable[float]) -> float | None:
    known = [value for value in values if math.isfinite(value)]
    return statistics.median(known) if known else None


def print_heading(title: str, columns: list[str]) -> None:
    print(f"\n{title}\n{'':{LABEL_WIDTH}}" + "".join(f"{column:>11}" for column in columns))


def print_line(label: str, cells: list[float | None], end: str = "") -> None:
    texts = ("-" if cell is None else f"{cell:.{3 if cell < 100 else 0}f}" for cell in cells)
    print(f"{label:{LABEL_WIDTH}}" + "".join(f"{text:>11}" for text in texts) + end)
