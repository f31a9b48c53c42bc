"""Prints a report in the format that was asked for."""

from __future__ import annotations

import sys

from hangwatch.model.report import Report
from hangwatch.render import as_json, html, text
from hangwatch.supervise.console import wants_colour


def show(report: Report, format_: str) -> None:
    if format_ == "text":
        write(text.render(report, colour=wants_colour(sys.stdout)))
    else:
        write((html if format_ == "html" else as_json).render(report))


def write(rendered: str) -> None:
    sys.stdout.buffer.write(rendered.encode())
    sys.stdout.flush()
