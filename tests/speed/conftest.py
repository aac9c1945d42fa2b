import pytest

from stoker.engine.fast.capture import Capture


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def plays(monkeypatch):
    """Grows by one for each step that a recording takes."""
    calls, play = [], Capture._play

    def counted(*arguments):
        calls.append(None)
        return play(*arguments)

    monkeypatch.setattr(Capture, "_play", counted)
    return calls
