"""Which device a command or a fit runs on."""

import torch

from d2r.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, which must be there; by default the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"cannot run on {name!r}; give cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"cannot run on {device}: torch finds {torch.cuda.device_count()} GPUs")
    return device
