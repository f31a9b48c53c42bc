"""A history of bounded size, for a run of any length."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Timeline(Generic[T]):
    """Keeps the latest items in full, and older ones evenly spaced in time."""

    def __init__(self, recent: int, older: int) -> None:
        self._recent: deque[tuple[float, T]] = deque(maxlen=recent)
        self._older: list[tuple[float, T]] = []
        self._room, self._spacing = older, 0.0

    def add(self, at: float, item: T) -> None:
        if len(self._recent) == self._recent.maxlen:
            leaving = self._recent[0]
            if not self._older or leaving[0] - self._older[-1][0] >= self._spacing:
                self._older.append(leaving)
            if len(self._older) > self._room:
                self._older = self._older[::2]
                self._spacing = (self._older[-1][0] - self._older[0][0]) / len(self._older)
        self._recent.append((at, item))

    def items(self) -> tuple[T, ...]:
        return tuple(item for _, item in (*self._older, *self._recent.copy()))
