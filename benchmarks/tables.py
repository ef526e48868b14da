"""Results that are plain tables of numbers, as the smaller benchmarks print and save them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

type Rows = dict[str, dict[str, float]]
"""For each row's name, its number in each column that it has."""


@dataclass
class Tables:
    command: str
    setting: str  # the card and the versions
    tables: dict[str, Rows] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Tables":
        return cls(**json.loads(path.read_text()))

    def add(self, title: str, rows: Rows, path: Path) -> None:
        """Prints one more table, and saves all so far."""
        self.tables[title] = rows
        print(f"{title}\n{markdown(rows)}\n", flush=True)
        path.write_text(json.dumps(vars(self), indent=1) + "\n")


def markdown(rows: Rows) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(_number(row[x]) if x in row else "" for x in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    """Keeps three digits, or the whole part if that has more."""
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
