"""ONNX for the operators that torch cannot translate, or spends many nodes on.

On one image, ONNX Runtime's time follows the number of nodes.
"""

from collections.abc import Sequence
from typing import Any

import onnxscript
import torch

op: Any = onnxscript.opset18
OPSET = op.version


def _index_select(self: Any, dim: int, index: Any) -> Any:
    """Along the last axis, Gather copies each number with a call of its own."""
    if dim in (1, -1) and len(self.shape) == 2 and isinstance(planes := self.shape[0], int) and planes > 1:
        return op.GatherElements(self, op.Expand(index, [planes, 1]), axis=1)
    return op.Gather(self, index, axis=dim)


def _lerp(self: Any, end: Any, weight: Any) -> Any:
    return op.Add(self, op.Mul(weight, op.Sub(end, self)))


def _softplus(self: Any) -> Any:
    return op.Softplus(self)


def _threshold(self: Any, threshold: float, value: float) -> Any:
    assert value == 0
    return op.ThresholdedRelu(self, alpha=threshold)


def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    shape = list(tensors[0].shape)
    if dim or not shape or not (stacked := _for_reshape([len(tensors), *shape])):
        return op.Concat(*(op.Unsqueeze(tensor, [dim]) for tensor in tensors), axis=dim)
    return op.Reshape(op.Concat(*tensors, axis=0), stacked)


def _unbind(self: Any, dim: int = 0) -> Any:
    shape, axes = list(self.shape), list(range(len(self.shape)))
    count, first = shape.pop(dim), op.Transpose(self, perm=[axes.pop(dim), *axes])  # most transposes cancel
    if count < 2 or not shape or not (sizes := _for_reshape(shape)):
        return [op.Gather(first, op.Constant(value_int=at)) for at in range(count)]
    joined = op.Reshape(first, [max(count * sizes[0], -1), *sizes[1:]])
    return op.Split(joined, axis=0, num_outputs=count)


def _for_reshape(shape: Sequence[Any]) -> list[int] | None:
    """With -1 for the size that depends on N; ``None`` if several do."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return sizes if sizes.count(-1) < 2 else None


aten = torch.ops.aten
TRANSLATIONS: dict[Any, Any] = {
    aten.index_select.default: _index_select,
    aten.lerp.Tensor: _lerp,
    aten.softplus.default: _softplus,
    aten.stack.default: _stack,
    aten.threshold.default: _threshold,
    aten.unbind.int: _unbind,
}
