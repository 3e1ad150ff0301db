"""Re-scoring the k best boxes from pixels: bagged LambdaMART and the SVM."""

from collections.abc import Callable

from d2r.pipeline.stage import Stage

METHODS: dict[str, Callable[..., list[Stage]]] = {}
PARTS: list[type[Stage]] = []
