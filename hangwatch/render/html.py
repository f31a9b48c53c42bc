from __future__ import annotations

import html

from hangwatch.model.report import Report
from hangwatch.render import text


def render(report: Report) -> str:
    return f"<pre>{html.escape(text.render(report))}</pre>"
