"""Tests a target with one small request, using the same code that a load test would."""

import msgspec
from msgspec.structs import replace

from tokenrig.console.saved_tests.document import Test, TestOptions
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.console.saved_tests.launch import bench_options
from tokenrig.console.targets.target import TargetWithSecrets
from tokenrig.loadtest.exchange import MS, Exchange, Fault
from tokenrig.loadtest.failure_remedies import explain
from tokenrig.loadtest.plan import Plan, make_plan
from tokenrig.loadtest.recording.reply_reader import Failed, Reply, call_text
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.sender.connection import Timeouts
from tokenrig.loadtest.sender.dialer import Dialer
from tokenrig.loadtest.sender.first_refusals import spelling_refusal
from tokenrig.loadtest.workload.bodies import Bodies, is_reasoning_model
from tokenrig.protocol.upstream.negotiation import Negotiation

_PROMPT = "Say hello in one short sentence."
_MAX_TOKENS = 32
_LONGEST_REPLY = 1000
_CHECK_KEY = "An admin must enter a valid key for this target."
_REMEDIES = {
    "http_401": _CHECK_KEY,
    "http_403": _CHECK_KEY,
    "http_429": "Wait a minute, or raise the quota.",
    "timeout": "The server may be busy, or loading the model. Try again.",
    "stalled": "The server may be busy, or loading the model. Try again.",
}


class ConnectionTestResult(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    # The reply's text, or its reasoning if there is no text. None for embeddings.
    reply: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None
    cause: str | None = None
    detail: str | None = None
    remedy: str | None = None


def plan_connection_test(resolved: TargetWithSecrets) -> Plan:
    limit = None if resolved.target.endpoint == "embeddings" else _MAX_TOKENS
    options = TestOptions(prompt=_PROMPT, max_tokens=limit, timeout="2m")
    test = Test(name="trial", target=resolved.target.id, options=options)
    return make_plan(bench_options(test, resolved, {}), resolved.environment())


async def try_once(plan: Plan) -> ConnectionTestResult:
    exchange = (await _negotiate(plan)).without(plan.secrets)
    reply = Reply(exchange, plan.settings.endpoint)
    if failure := reply.failure:
        detail = plan.secrets.quote(failure.detail)
        usual = explain(Failed(failure.cause, detail)).partition("\n")[2]
        remedy = _REMEDIES.get(failure.cause) or reworded(usual) or "Check the server's log."
        return ConnectionTestResult(ok=False, cause=failure.cause, detail=detail, remedy=remedy)
    text = "".join(chunk.text + call_text(chunk) for chunk in reply.chunks)
    text = text or "".join(chunk.reasoning for chunk in reply.chunks)
    return ConnectionTestResult(
        ok=True,
        # Redact again: a key that was echoed across chunks is whole only after joining them.
        reply=plan.secrets.quote(text, _LONGEST_REPLY) or None,
        ttft_ms=(reply.times[0] - exchange.started) / MS
        if reply.streamed and reply.times
        else None,
        latency_ms=(reply.ended - exchange.started) / MS,
    )


async def _negotiate(plan: Plan) -> Exchange:
    """Sends the request, and retries with other field names if they are refused, as a run does."""
    settings = replace(plan.settings, reasoning_model=is_reasoning_model(plan.settings))
    turn = Turn([{"role": "user", "content": _PROMPT}])
    bodies = Bodies(settings, plan.target.address)
    draft = bodies.draft(Row((turn,)), turn, turn.messages)
    negotiation = Negotiation(bodies.quirks, bodies.route, draft.negotiable)
    refused: dict[str, Exchange] = {}
    while True:
        exchange = await _send(plan, msgspec.json.encode(draft.joined(negotiation.body)))
        error = spelling_refusal(exchange, Reply(exchange, settings.endpoint), plan.secrets)
        if error is None:
            return exchange
        refused.setdefault(error.message, exchange)
        if not negotiation.retry_after(error):
            return refused[negotiation.error.message]


async def _send(plan: Plan, body: bytes) -> Exchange:
    settings = plan.settings
    dialer = Dialer(plan.target.route, Timeouts(settings.timeout_s, settings.idle_timeout_s))
    connection = await dialer.open()
    if isinstance(connection, Fault):
        return Exchange(0, 0, fault=connection)
    try:
        await connection.send(plan.target.post_request(body))
        return connection.take_exchange()
    finally:
        connection.close()
