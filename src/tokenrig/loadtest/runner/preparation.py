"""Prepares a run: starts its senders, loads its prompts, finds its model and stores it."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import UNSET
from msgspec.structs import replace

from tokenrig.config.machine import home_folder, raise_open_file_limit
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.plan import Plan
from tokenrig.loadtest.recording.result_writer import ResultWriter, now
from tokenrig.loadtest.result import Result, Settings
from tokenrig.loadtest.run_folder import TOKENIZER_NOTE, RunFolder
from tokenrig.loadtest.runner.model_discovery import deployment, only_model
from tokenrig.loadtest.runner.progress_file import ProgressFileWriter
from tokenrig.loadtest.runner.run import Run
from tokenrig.loadtest.runner.watcher import Watcher
from tokenrig.loadtest.runner.worker_pool import LocalWorkerPool, Lost, WorkerPool
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.workload.bodies import is_reasoning_model
from tokenrig.loadtest.workload.prompt_source import PromptSource, gather
from tokenrig.protocol.urls import is_loopback
from tokenrig.store.database import Database
from tokenrig.store.runs import RunStore

_OTHER_FILES = 64
# Nothing bounds how many requests an open loop has in flight.
_OPEN_LOOP_FILES = 2**17


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@contextlib.contextmanager
def prepare_run(plan: Plan, watcher: Watcher, claimed_id: str | None = None) -> Iterator[Run]:
    """Makes every check that it can, and finds the model. If a check fails, nothing is stored.

    A run that was claimed from the queue is already stored, and the parent process owns its folder.
    """
    run_id = claimed_id or new_run_id()
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as unless_stored:
        worker_pool, plan = _start_worker_pool(plan)
        stack.callback(worker_pool.close)
        home = home_folder()
        store = RunStore(stack.enter_context(contextlib.closing(Database(home))))
        RunFolder.sweep(home)
        folder = RunFolder.lent(home, run_id) if claimed_id else RunFolder.create(home, run_id)
        stack.callback(folder.close)
        if not claimed_id:
            unless_stored.callback(folder.delete)
        prompt_source = gather(plan, folder.path)
        plan = dataclasses.replace(plan, secrets=prompt_source.secrets)
        if prompt_source.tokenizer:
            folder.leave_note(TOKENIZER_NOTE, prompt_source.tokenizer.source)
        started_at = now()
        _set_up(worker_pool, plan, prompt_source, folder, watcher)
        settings, error = prompt_source.settings, None
        try:
            settings = replace(settings, model=settings.model or _find_model(worker_pool, plan))
        except InvalidInput:
            raise
        except TokenrigError as failure:
            error = failure.message
        settings, warnings = _for_model(settings)
        result = Result(
            id=run_id,
            name=plan.options.name,
            status="running",
            error=error,
            started_at=started_at,
            settings=_without_secrets(settings, plan),
            warnings=[*_loopback_warning(plan), *prompt_source.warnings, *warnings],
            capacity=plan.capacity or UNSET,
        )
        count_tokens = prompt_source.tokenizer.count if prompt_source.tokenizer else None
        if claimed_id:
            store.set_result(run_id, result.status, result.to_json())
        else:
            store.create(run_id, result.to_json())
        result_writer = ResultWriter(store, folder, result, count_tokens)
        unless_stored.pop_all()
        kind = _search() if plan.capacity else Run
        yield kind(
            plan,
            settings,
            prompt_source.rows,
            result,
            worker_pool,
            result_writer,
            ProgressFileWriter(folder, watcher),
        )


def _search() -> type[Run]:
    # The search imports numpy, which should not delay the first request of other runs.
    from tokenrig.loadtest.capacity.search import Search

    return Search


def _start_worker_pool(plan: Plan) -> tuple[WorkerPool, Plan]:
    """Starts the senders. The returned plan has their number, which may depend on the cluster."""
    if plan.settings.ray is None:
        _check_file_limit(plan)
        return LocalWorkerPool(plan.settings.processes), plan
    from tokenrig.loadtest.runner.ray_worker_pool import RayWorkerPool

    # Each sender needs a socket and a spool file in this process.
    raise_open_file_limit(_OPEN_LOOP_FILES)
    worker_pool = RayWorkerPool(plan.settings.ray, plan.options.processes)
    settings = replace(plan.settings, processes=len(worker_pool.alive), nodes=worker_pool.nodes)
    return worker_pool, dataclasses.replace(plan, settings=settings)


def _check_file_limit(plan: Plan) -> None:
    settings, search = plan.settings, plan.capacity
    if not settings.concurrency:
        return
    users = int(search.max) if search else max(settings.concurrency)
    connections = -(-users // settings.processes)
    wanted = connections + _OTHER_FILES
    limit = raise_open_file_limit(wanted)
    if limit < wanted:
        raise InvalidInput(
            f"{connections} users in a process need {wanted} open files, and the limit is {limit}. "
            "Raise the hard limit (ulimit -Hn), give more --processes, or lower "
            f"{'--max' if search else '--concurrency'}."
        )


def _open_files(plan: Plan) -> int:
    """How many open files one sender needs, even if it has to carry the whole load."""
    users = plan.settings.concurrency
    if not users:
        return _OPEN_LOOP_FILES
    # A connection that is being closed and its successor are open together for a moment.
    return 2 * (int(plan.capacity.max) if plan.capacity else max(users)) + _OTHER_FILES


def _loopback_warning(plan: Plan) -> Iterator[str]:
    route = plan.target.route
    hop = route.proxy.address if route.proxy else route.address
    if (plan.settings.nodes or 1) > 1 and is_loopback(hop.host):
        yield (
            f"{hop.authority} is a loopback address, so each of the {plan.settings.nodes} nodes "
            "sent to itself. To load one server, give an address that every node reaches it by."
        )


def _set_up(
    worker_pool: WorkerPool,
    plan: Plan,
    prompt_source: PromptSource,
    folder: RunFolder,
    watcher: Watcher,
) -> None:
    setup = messages.Setup(
        sender=0,
        route=plan.target.route,
        post_head=plan.target.post_head,
        secrets=plan.secrets,
        timeouts_s=(plan.settings.timeout_s, plan.settings.idle_timeout_s),
        folder=None,
        words=list(prompt_source.words),
        origin=time.monotonic_ns(),
        echo=watcher.echoes,
        endpoint=plan.settings.endpoint,
        open_files=_open_files(plan),
    )
    worker_pool.set_up(setup, folder.path)


def _find_model(worker_pool: WorkerPool, plan: Plan) -> str:
    if name := deployment(plan.target.address):
        return name
    worker_pool.tell(0, messages.Ask(plan.target.models_request()))
    while True:
        for _, report in worker_pool.listen(1):
            if isinstance(report, messages.Answer):
                return only_model(report.exchange, plan.target.address, plan.secrets)
            if isinstance(report, Lost):
                raise TokenrigError(report.cause)


def _for_model(settings: Settings) -> tuple[Settings, list[str]]:
    if not is_reasoning_model(settings):
        return settings, []
    if settings.temperature is None or "temperature" in settings.extra:
        return replace(settings, reasoning_model=True), []
    left_out = "Reasoning models take no temperature, so none was sent. --extra can force one."
    return replace(settings, reasoning_model=True, temperature=None), [left_out]


def _without_secrets(settings: Settings, plan: Plan) -> Settings:
    hide = plan.secrets.hide_in_fields
    return replace(settings, prompt=hide(settings.prompt), extra=hide(settings.extra))
