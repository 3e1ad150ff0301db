"""Detect2Rank and its naive merges."""

from collections.abc import Callable

from d2r.pipeline.stage import Stage

METHODS: dict[str, Callable[..., list[Stage]]] = {}
PARTS: list[type[Stage]] = []
