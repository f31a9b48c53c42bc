"""The public JSON of a report, in which unknown fields are null."""

from __future__ import annotations

import json

from hangwatch.model.codec import encode
from hangwatch.model.report import Report


def render(report: Report) -> str:
    return json.dumps(encode(report, defaults=True)) + "\n"
