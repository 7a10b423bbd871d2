"""`tokenrig.bench`."""

import os
import signal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenrig.loadtest.result import Result


def bench(url: str, **options: Any) -> "Result":
    """Load-tests an endpoint, stores the run, and returns its result.

    The options are the flags of `tokenrig bench`, as in `concurrency=[1, 8], duration="30s"`.
    Wrong ones raise `TokenrigError`. A run that fails is returned, with its `status` and `error`.
    Ctrl-C stores the run as stopped, and then raises `KeyboardInterrupt`.
    """
    from tokenrig.loadtest.options import read_options
    from tokenrig.loadtest.plan import make_plan
    from tokenrig.loadtest.runner.preparation import prepare_run
    from tokenrig.loadtest.runner.signals import stopping_on
    from tokenrig.loadtest.runner.watcher import Watcher

    plan = make_plan(read_options({"url": url, **options}), os.environ)
    with prepare_run(plan, Watcher()) as run, stopping_on([signal.SIGINT], run.stop) as came:
        result = run.execute()
    if came:
        raise KeyboardInterrupt
    return result
