import pytest

import d2r


@pytest.fixture(scope="session")
def simulated():
    return d2r.simulate(120, seed=1)


@pytest.fixture(scope="session")
def fitted(simulated):
    """The default method. Tests that change it take a copy."""
    return d2r.fit(*simulated, progress=False)


@pytest.fixture
def results():
    """Lists of dicts on six images that the fit has not seen."""
    return {name: table.to_list() for name, table in d2r.simulate(6, seed=2)[0].items()}
