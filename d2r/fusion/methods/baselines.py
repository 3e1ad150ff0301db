"""NMS and weighted boxes fusion, with options tuned on the fit images."""

from collections.abc import Callable

from d2r.pipeline.stage import Stage

METHODS: dict[str, Callable[..., list[Stage]]] = {}
PARTS: list[type[Stage]] = []
