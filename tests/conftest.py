import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    if "D2R_DATA" not in os.environ:
        pytest.skip("set D2R_DATA to the folder of real detector outputs (docs/data.md)")
    return Path(os.environ["D2R_DATA"])
