"""The default method."""

from collections.abc import Callable

from d2r.fusion.calibrate import Calibrate
from d2r.fusion.suppress import Suppress
from d2r.fusion.trim import Trim
from d2r.pipeline.stage import Stage


def net() -> list[Stage]:
    return [Trim(), Calibrate(floor=0.003), Suppress()]


METHODS: dict[str, Callable[..., list[Stage]]] = {"net": net}
PARTS: list[type[Stage]] = [Trim, Calibrate, Suppress]
