"""The default method."""

from collections.abc import Callable

from d2r.fusion.calibrate import Calibrate
from d2r.fusion.floor import Floor
from d2r.fusion.trim import Trim
from d2r.pipeline.stage import Stage
from d2r.rankers.net import NeighbourNet


def net(width: int = NeighbourNet.width, epochs: int = NeighbourNet.epochs) -> list[Stage]:
    return [Trim(), Calibrate(), Floor(), NeighbourNet(width=width, epochs=epochs)]


METHODS: dict[str, Callable[..., list[Stage]]] = {"net": net}
PARTS: list[type[Stage]] = [Trim, Calibrate, Floor, NeighbourNet]
