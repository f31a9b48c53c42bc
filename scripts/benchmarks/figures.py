"""One line of the table, and the statistics in it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    measured: str
    target: str = ""
    holds: bool | None = None


def spread(values: Sequence[float], unit: str, digits: int = 1) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})"


def at_most(what: str, values: Sequence[float], limit: float, unit: str, digits: int = 1) -> Figure:
    holds = statistics.median(values) <= limit
    return Figure(what, spread(values, unit, digits), f"{limit:g} {unit}", holds)
