"""A second device for machines that have none. Its tensors lie on the CPU, under an accelerator's rules."""

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "nonzero",
    "masked_select",
    "unique",
    "bincount",
}
INDEXING = {"__getitem__", "__setitem__"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_there(tensor):
    return hasattr(tensor.untyped_storage(), "simulated")


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class SimulatedDevice(TorchFunctionMode):
    """Inside the block, ``device`` exists. It refuses mixed devices, and float64 if it is ``mps``.

    Attributes:
        waits: the calls so far for which the host would have waited.
    """

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits = torch.device(kind, 0), 0

    def trainer_options(self):
        class Accelerator(CPUAccelerator):
            def setup_device(self, device):
                pass

        return {"strategy": SingleDeviceStrategy(self.device, Accelerator())}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__" and func.__self__ is Tensor.device:
            return self.device if is_there(args[0]) else CPU
        if name == "__get__" and func.__self__ is Tensor.is_cpu:
            return not is_there(args[0])
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        given = tensors(args, kwargs)
        there = any(map(is_there, given))
        named = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if self._names_it(leaf) or self._names_it(leaf, "cpu")
        ]
        if name in ("to", "type_as", "cpu") or named:
            target = self._names_it(named[0]) if named else name != "cpu" and is_there(given[-1])
            args, kwargs = tree_map(lambda leaf: CPU if self._names_it(leaf) else leaf, (args, kwargs))
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and given and is_there(given[0]) != target:
                result = result.clone()
            return self._placed(result) if target else result
        if there:
            self._check(name, given)
            masked = name in INDEXING and any(index.dtype == torch.bool for index in tensors(args[1]))
            self.waits += name in READS or masked
        result = func(*args, **kwargs)
        return self._placed(result) if there and name not in MAY_MIX else result

    def _names_it(self, value, kind=None):
        return isinstance(value, str | torch.device) and str(value).split(":")[0] == (
            kind or self.device.type
        )

    def _check(self, name, given):
        if name in ("numpy", "__array__"):
            raise TypeError(f"a tensor on {self.device} cannot become an array")
        mixed = any(tensor.ndim and not is_there(tensor) for tensor in given)
        if mixed and name not in MAY_MIX and not (name in INDEXING and is_there(given[0])):
            raise RuntimeError(f"{name} got tensors on the CPU and on {self.device}")

    def _placed(self, result):
        for tensor in tensors(result):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().simulated = True
        return result
