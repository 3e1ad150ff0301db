import io
from contextlib import nullcontext, redirect_stderr

import pytest

from d2r.pipeline import progress


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_a_bar_shows_only_on_a_terminal_and_when_asked_for(asked, terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    with redirect_stderr(stream), nullcontext() if asked is None else progress.bars(asked):
        assert list(progress.bar(range(3), 3, "boosting", "model")) == [0, 1, 2]
    assert ("boosting" in stream.getvalue()) == bool(asked and terminal)
