"""Reads the CSV that `ncu` prints, in any of its layouts and units."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TABLE = re.compile(r'^"ID",', re.MULTILINE)
_SCALES = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_SECONDS |= {f"{short[:-1]}second": seconds for short, seconds in _SECONDS.items()}


@dataclass
class Launch:
    """One launch of a kernel. Its numbers are in bytes, seconds and hertz."""

    name: str
    numbers: dict[str, float] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)

    def add(self, metric: str, unit: str, text: str) -> None:
        try:
            value = float(text.replace(",", "")) * _scale(unit)
        except ValueError:
            self.words[metric] = text
        else:
            if math.isfinite(value):
                self.numbers[metric] = value


def parse(output: str) -> list[Launch]:
    """The launches in a raw or a details page, whatever else the program printed around it."""
    start = _TABLE.search(output)
    if start is None:
        return []
    launches: dict[str, Launch] = {}
    units: dict[str, str] = {}
    for row in _rows(output[start.start() :]):
        if not row["ID"]:
            units = row
        elif row["ID"].isdecimal() and "Kernel Name" in row:
            launch = launches.setdefault(row["ID"], Launch(row["Kernel Name"]))
            if "Metric Name" in row:
                launch.words |= {column: row.get(column, "") for column in ("Grid Size", "Block Size")}
                launch.add(row["Metric Name"], row.get("Metric Unit", ""), row.get("Metric Value", ""))
            else:
                for metric, text in row.items():
                    launch.add(metric, units.get(metric, ""), text)
    return list(launches.values())


@dataclass(frozen=True)
class Instruction:
    text: str
    samples: int
    """How often a warp was found waiting on it."""
    wasted_sectors: int
    """Sectors of global memory fetched beyond those that a coalesced access needs."""


def parse_source(output: str) -> dict[str, tuple[Instruction, ...]]:
    """Each kernel's instructions, from a source page."""
    kernels = {}
    for section in re.split(r'^(?="Kernel Name",)', output, flags=re.MULTILINE)[1:]:
        title, _, table = section.partition("\n")
        kernels[next(csv.reader([title]))[1]] = tuple(
            Instruction(
                " ".join(row["Source"].split()),
                _count(row.get("# Samples", "")),
                _count(row.get("L2 Theoretical Sectors Global Excessive", "")),
            )
            for row in _rows(table)
            if "Source" in row
        )
    return kernels


def _rows(table: str) -> Iterator[dict[str, str]]:
    reader = csv.reader(io.StringIO(table, newline=""))
    header = next(reader, [])
    return (dict(zip(header, row, strict=False)) for row in reader if row)


def _count(text: str) -> int:
    digits = text.replace(",", "")
    return int(digits) if digits.isdecimal() else 0


def _scale(unit: str) -> float:
    above, _, below = unit.partition("/")
    return _factor(above) / _factor(below)


def _factor(unit: str) -> float:
    if unit[1:] in ("byte", "hz"):
        return _SCALES.get(unit[0], 1)
    return _SECONDS.get(unit, 1)
