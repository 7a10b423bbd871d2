import asyncio
import inspect

import pytest

from tests.support.managed import StandIn
from tokenrig.engines.managed import engine, supervisor
from tokenrig.engines.prepare_process import prepare_for


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Files are found in this process, and waits are short, to save time."""

    async def prepare(settings):
        return prepare_for(settings)

    monkeypatch.setattr(engine, "prepare_in_child", prepare)
    monkeypatch.setattr(engine, "has_gpu", lambda environment: False)
    monkeypatch.setattr(supervisor, "BACKOFF_S", (0.01, 0.02))
    monkeypatch.setattr(supervisor, "GRACE_S", 0.3)
    program = StandIn(tmp_path)
    yield program
    assert program.survivors() == []
