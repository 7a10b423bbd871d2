"""Checks the options, including their conflicts, and turns them into a plan for the run.

A plan has passed every check that needs neither a server nor a dataset.
"""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tokenrig.config import values
from tokenrig.config.machine import usable_cores
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.capacity.bisection import FIRST_LOAD, LEAST_RATE
from tokenrig.loadtest.capacity.document import Capacity
from tokenrig.loadtest.options import Options, flag
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Endpoint
from tokenrig.loadtest.slo import ERRORS, read_slos
from tokenrig.loadtest.target import Target
from tokenrig.loadtest.workload.synthetic import DEFAULT_INPUT_TOKENS, MIN_OWN_TOKENS
from tokenrig.process.ray_placement import check_address
from tokenrig.protocol.secrets import Secrets

_ONE_OF = (
    ("concurrency", "rate", "trace"),
    ("requests", "requests_per_user", "duration"),
    ("prompt", "dataset", "input_tokens"),
    ("prompt", "dataset", "prefix_tokens"),
    ("dataset", "trace"),
)
_NEEDS = {
    "arrival": ("rate",),
    "trace_speed": ("trace",),
    "encoding": ("dataset", "trace"),
    "columns": ("dataset", "trace"),
    "max": ("by",),
}
_NOT_WITH = {"requests_per_user": ("rate", "trace"), "ramp": ("trace",)}
_NOT_IN_A_SEARCH = {
    ("concurrency", "rate", "trace", "trace_speed"): "it chooses the load. Use --by and --max",
    ("requests", "requests_per_user"): "its levels are timed. Use --duration",
}
_OF_CHAT = ("turns", "thinking", "reasoning_model")
_NOT_FOR: dict[Endpoint, tuple[str, ...]] = {
    "chat": (),
    "completions": _OF_CHAT,
    "embeddings": (*_OF_CHAT, "max_tokens", "temperature", "ignore_eos"),
    # These two APIs always report usage.
    "responses": ("no_usage",),
    "messages": ("no_usage", "reasoning_model"),
}

_N = TypeVar("_N", bound=float | None)

DEFAULT_REQUESTS_PER_USER = 4
DEFAULT_DURATION_S = 30.0
DEFAULT_SEARCH_DURATION_S = 10.0
DEFAULT_MAX_LOAD = {"concurrency": 1024, "rate": 1000}
DEFAULT_MAX_TOKENS = 128
DEFAULT_BURSTINESS = 0.5
# Users, or requests a second, that one sender carries with ease.
_LOAD_OF_A_SENDER = 500
_LARGEST = 10**9
_MAX_INPUT_TOKENS = 10**7
_OWN_OPTIONS = {
    "model": "--model",
    "messages": "--prompt",
    "prompt": "--prompt",
    "input": "--prompt",
    "stream": "--no-stream",
}


def check_conflicts(options: Options, endpoint: Endpoint) -> None:
    if options.by:
        _check_search(options)
    for names in _ONE_OF:
        if len(given := options.given(*names)) > 1:
            raise InvalidInput(f"Give just one of {' and '.join(given)}.")
    for name, needed in _NEEDS.items():
        searched = options.by in needed
        if options.given(name) and not (options.given(*needed) or searched):
            either = " or ".join(map(flag, needed))
            raise InvalidInput(f"{flag(name)} needs {either}. Add that, or leave it out.")
    for name, others in _NOT_WITH.items():
        if options.given(name) and (given := options.given(*others)):
            raise InvalidInput(f"{flag(name)} does not go with {given[0]}. Leave one out.")
    if options.burstiness is not None and options.arrival != "gamma":
        raise InvalidInput("--burstiness needs --arrival gamma. Add that, or leave it out.")
    if given := options.given(*_NOT_FOR[endpoint]):
        raise InvalidInput(f"{given[0]} does not apply to {endpoint}. Leave it out.")


def _check_search(options: Options) -> None:
    for names, reason in _NOT_IN_A_SEARCH.items():
        if given := options.given(*names):
            raise InvalidInput(f"{given[0]} does not apply to a search: {reason}.")
    if not options.slo:
        raise InvalidInput("A search needs something to meet. Give --slo, such as 'ttft_p95<1s'.")
    if options.arrival and options.by != "rate":
        raise InvalidInput("--arrival needs --by rate. Add that, or leave it out.")


@dataclass(frozen=True)
class Plan:
    options: Options
    target: Target
    secrets: Secrets
    # Secrets have not yet been removed from these settings.
    settings: Settings
    # Where a dataset or a trace is, if not in the working folder.
    files: Path | None = None
    # The initial state of a capacity search, or None for a plain run.
    capacity: Capacity | None = None


def make_plan(options: Options, environment: Mapping[str, str], files: Path | None = None) -> Plan:
    given = options.header or []
    headers = list(given.items() if isinstance(given, dict) else map(values.read_header, given))
    target = Target(
        options.url,
        model=options.model,
        endpoint=options.endpoint,
        headers=headers,
        key_variable=options.api_key_env,
        ca_file=options.ca_file,
        environment=environment,
    )
    check_conflicts(options, target.endpoint)
    if options.ray is not None:
        check_address(options.ray)
    slos = [options.slo] if isinstance(options.slo, str) else options.slo or []
    proxy, capacity = target.route.proxy, _search(options)
    settings = Settings(
        url=target.shown_url,
        endpoint=target.endpoint,
        model=options.model,
        header_names=tuple(name for name, _ in headers),
        proxy=proxy.address.authority if proxy else None,
        slo=tuple(slo.text for slo in read_slos(slos)),
        tokenizer=options.tokenizer,
        ray=options.ray,
        # JSON readers lose digits above 2**53, and the recorded seed must reproduce the run.
        seed=secrets.randbits(48)
        if options.seed is None
        else _within("--seed", options.seed, 0, 2**53),
        **_load(options, capacity),
        **_length(options),
        **_prompts(options),
        **_request(options, target.endpoint),
    )
    if settings.ramp_s and settings.duration_s and settings.ramp_s > settings.duration_s:
        raise InvalidInput("--ramp is part of each level. Give a --duration at least as long.")
    unbounded = settings.endpoint != "embeddings" and (settings.max_tokens or 0) < 1
    if settings.max_total_tokens and unbounded:
        raise InvalidInput("--max-total-tokens needs a limit on each reply, which --extra removes.")
    for slo in read_slos(slos) if capacity and not settings.stream else ():
        if slo.metric not in (ERRORS, "latency"):
            raise InvalidInput(f"--slo '{slo.text}' needs a stream. Give one on latency instead.")
    hidden = Secrets.of(target.secret_values, target.address.query, settings.extra)
    return Plan(options, target, hidden, settings, files, capacity)


def _search(options: Options) -> Capacity | None:
    if options.by is None:
        return None
    most = DEFAULT_MAX_LOAD[options.by] if options.max is None else options.max
    if options.by == "rate":
        return Capacity(by="rate", max=float(_within("--max", most, LEAST_RATE)))
    if _within("--max", most, 1) % 1:
        raise InvalidInput("--max counts users. Give a whole number, or search with --by rate.")
    return Capacity(by="concurrency", max=int(most))


def _load(options: Options, capacity: Capacity | None) -> dict[str, Any]:
    load: dict[str, Any] = {"ramp_s": _time("--ramp", options.ramp)}
    levels: tuple[float, ...] = (1,)
    if options.trace is not None:
        speed = 1.0 if options.trace_speed is None else options.trace_speed
        load |= {"trace": options.trace, "trace_speed": _within("--trace-speed", speed, 0.001)}
    elif options.rate is not None or options.by == "rate":
        rates = min(FIRST_LOAD, capacity.max) if capacity else options.rate
        assert rates is not None
        levels = tuple(_within("--rate", r, 0.001) for r in values.read_rates("--rate", rates))
        # Random arrivals need far longer levels to give the same verdict twice.
        usual = "constant" if capacity else "poisson"
        load |= {"rate": levels, "arrival": options.arrival or usual}
        if options.arrival == "gamma":
            shape = DEFAULT_BURSTINESS if options.burstiness is None else options.burstiness
            load["burstiness"] = _within("--burstiness", shape, 0.01, 1000)
    else:
        if options.concurrency is not None:
            levels = values.read_levels("--concurrency", options.concurrency)
        load["concurrency"] = tuple(_within("--concurrency", users, 1) for users in levels)
    # Half of the cores are left for recording, and for a server on the same machine.
    most = capacity.max if capacity else max(levels)
    enough = min(math.ceil(most / _LOAD_OF_A_SENDER), max(1, usable_cores() // 2))
    asked = _within("--processes", options.processes, 1, 256)
    return load | {"processes": asked or enough}


def _length(options: Options) -> dict[str, Any]:
    length = {
        "requests": _within("--requests", options.requests, 1),
        "requests_per_user": _within("--requests-per-user", options.requests_per_user, 1),
        "duration_s": _time("--duration", options.duration),
    }
    if not any(length.values()) and options.trace is None:
        ramp_s = _time("--ramp", options.ramp)
        if options.by:
            length["duration_s"] = (ramp_s or 0) + DEFAULT_SEARCH_DURATION_S
        elif options.rate is None and ramp_s is None:
            length["requests_per_user"] = options.turns or DEFAULT_REQUESTS_PER_USER
        else:
            length["duration_s"] = (ramp_s or 0) + DEFAULT_DURATION_S
    return length | {
        "warmup": _within("--warmup", options.warmup, 0),
        "max_total_tokens": _within("--max-total-tokens", options.max_total_tokens, 1, 2**53),
    }


def _prompts(options: Options) -> dict[str, Any]:
    prompts: dict[str, Any] = {
        "prompt": options.prompt,
        "dataset": options.dataset,
        "turns": _within("--turns", options.turns, 1, 10_000),
    }
    if options.think_time is not None:
        pauses = values.read_duration_range("--think-time", options.think_time)
        prompts["think_time_s"] = tuple(_within("--think-time", pause, 0) for pause in pauses)
    if options.prompt is not None or options.dataset is not None:
        return prompts
    asked = DEFAULT_INPUT_TOKENS if options.input_tokens is None else options.input_tokens
    least, most = (
        _within("--input-tokens", length, MIN_OWN_TOKENS, _MAX_INPUT_TOKENS)
        for length in values.read_range("--input-tokens", asked)
    )
    prefix = _within("--prefix-tokens", options.prefix_tokens or 0, 0)
    if least - prefix < MIN_OWN_TOKENS:
        raise InvalidInput(
            "The prefix is part of --input-tokens, and each request needs some tokens of its "
            f"own. Give --input-tokens {prefix + MIN_OWN_TOKENS} or more."
        )
    top = most if most > least else None
    return prompts | {"input_tokens": least, "input_tokens_max": top, "prefix_tokens": prefix}


def _request(options: Options, endpoint: Endpoint) -> dict[str, Any]:
    """`--extra` wins over the options, so what it sets is what is recorded."""
    extra, generates = values.read_extra(options.extra), endpoint != "embeddings"
    for field, option in _OWN_OPTIONS.items():
        if field in extra:
            raise InvalidInput(f"--extra cannot set '{field}'. Use {option}.")
    limit = _within("--max-tokens", options.max_tokens, 1) or DEFAULT_MAX_TOKENS
    if endpoint == "responses":
        limit = extra.get("max_output_tokens", limit)
    else:
        limit = extra.get("max_completion_tokens") or extra.get("max_tokens", limit)
    if endpoint == "messages" and limit is None:
        raise InvalidInput("Messages needs max_tokens, which --extra removes. Leave it in.")
    temperature = extra.get("temperature", options.temperature)
    temperature = (
        _within("--temperature", temperature, 0) if type(temperature) in (int, float) else None
    )
    return {
        "max_tokens": _within("--extra's limit", limit, -1)
        if generates and type(limit) is int
        else None,
        "temperature": None if temperature is None else float(temperature),
        "stream": generates and not options.no_stream,
        "ignore_eos": bool(extra.get("ignore_eos", options.ignore_eos)),
        "usage": not options.no_usage,
        "thinking": None if options.thinking is None else options.thinking in (True, "on"),
        "reasoning_model": options.reasoning_model,
        "extra": extra,
        "timeout_s": _time("--timeout", options.timeout),
        "idle_timeout_s": _time("--idle-timeout", options.idle_timeout),
    }


def _time(option: str, given: str | float | None) -> float | None:
    return None if given is None else _within(option, values.read_duration(option, given), 0.001)


def _within(option: str, value: _N, least: float, most: float = _LARGEST) -> _N:
    if value is None or least <= value <= most:
        return value
    bound = f"at most {most:,}" if value > most else f"at least {least:,}"
    raise InvalidInput(f"{option} must be {bound}.")
