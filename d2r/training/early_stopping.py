"""Early stopping that allows for the noise of a small held-out set."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from d2r.training.steps import trainable

_PATIENCE = 5


@dataclass
class BestEpoch:
    """Keeps the latest weights whose held-out mAP is within the noise of the highest so far.

    Attributes:
        objects: how many the held-out images have. The noise falls with its square root.
    """

    objects: int
    highest: float = -math.inf
    worse_epochs: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, score: float, model: nn.Module) -> bool:
        """Note an epoch's score, and say whether to stop."""
        if not self.objects:
            return False
        self.highest = max(self.highest, score)
        if score >= self.highest - 0.2 / math.sqrt(self.objects):
            self.worse_epochs = 0
            self.weights = {name: weight.detach().clone() for name, weight in trainable(model).items()}
        else:
            self.worse_epochs += 1
        return self.worse_epochs >= _PATIENCE

    def restore(self, model: nn.Module) -> None:
        model.load_state_dict(self.weights, strict=False)
