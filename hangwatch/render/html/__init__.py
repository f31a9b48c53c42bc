"""The report as one HTML file that needs no script and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable
from importlib import resources

from hangwatch.model.report import Report
from hangwatch.render.html import context, memory, stacks, steps, verdict
from hangwatch.render.html.markup import Child, Markup, aside, join, tag

_Section = Callable[[Report], Child]
_SECTIONS: tuple[tuple[str, str, _Section], ...] = (
    ("chain", "Who waits for whom", verdict.chain),
    ("facts", "What was seen", verdict.facts),
    ("source", "The line", verdict.source),
    ("steps", "Steps", steps.section),
    ("memory", "Host memory", memory.section),
    ("warnings", "Warnings", context.warnings),
    ("stacks", "Stacks", stacks.section),
    ("gaps", "What could not be read", context.gaps),
    ("run", "The run", context.run),
)


def render(report: Report) -> str:
    style = resources.files(__name__).joinpath("report.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    body = tag("main", verdict.header(report), (_section(report, *parts) for parts in _SECTIONS))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', f'hangwatch: {verdict.title(report)}')}\n"
        f"<style>{style}</style></head>\n<body>{body}</body></html>\n"
    )


def _section(report: Report, name: str, heading: str, draw: _Section) -> Markup | None:
    try:
        content = join(draw(report))
    except (ArithmeticError, ValueError, OSError):  # Absurd numbers must not cost us the verdict.
        content = aside("This part cannot be shown: its saved numbers are out of range.")
    return tag("section", tag("h2", heading), content, id=name) if content else None
