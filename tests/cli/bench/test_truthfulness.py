"""Runs that must not pass, or that must say what they really measured."""

import json
from pathlib import Path

import pytest

from tests.support.bench import stored
from tests.support.scripted_server import DONE, answer, delta, event, stream, usage, whole
from tokenrig.console.webhooks.message import about

SLO = "--slo latency_p95<1m"
KEY = "sk-Abc123def456GHI789"


def told():
    """What a webhook says of the last run."""
    return about("end", stored()[0], None).text


def named(model):
    return stream(event({"model": model, "choices": [{"text": "a"}]}), usage(5, 1), DONE)


def test_replies_that_name_another_model_are_put_under_its_name(bench, serve):
    ran = bench(serve(lambda _: named("spare")).url, "--html report.html", to="result.json")
    assert ran.out.strip().startswith("spare (answering for m) at ")
    result = json.loads(Path("result.json").read_text())
    assert result["warnings"][0].startswith("Replies name spare, and not m.")
    assert result["levels"][0]["other_models"] == {"spare": 4}
    assert "Model: spare (answering for m)" in told()
    assert "<title>Load test of spare (answering for m)" in Path("report.html").read_text()


def test_a_dated_name_is_the_model_that_was_asked(bench, serve):
    ran = bench(serve(lambda _: named("m-2026-01-31")).url, SLO)
    assert (ran.code, "other_models" in ran.level, "m-2026" in ran.err) == (0, False, False)


def test_a_run_fails_if_another_model_takes_over(bench, serve):
    server = serve(lambda request: named("m" if request.number < 3 else "m-mini"))
    ran = bench(server.url, f"--concurrency 1,2 --requests 2 {SLO}")
    assert (ran.code, ran.result["status"], ran.result["slo_met"]) == (1, "failed", None)
    assert "1 of 4 replies came from m-mini" in ran.result["error"]


@pytest.mark.parametrize(
    ("headers", "errors"),
    [
        ({"x_tokenrig_fallback": "spare"}, {"other_model": 4}),
        ({"x_litellm_attempted_fallbacks": 1}, {"other_model": 4}),
        ({"x_litellm_attempted_fallbacks": 0}, {}),
    ],
)
def test_a_reply_that_the_server_calls_a_fallbacks_is_a_failure(bench, serve, headers, errors):
    ran = bench(serve(lambda _: whole(200, {"choices": [{"text": "a"}]}, **headers)).url)
    assert (ran.code, ran.level["errors"]) == (bool(errors), errors)


@pytest.mark.parametrize(("every", "percent"), [(1, 100), (2, 50)])
def test_empty_replies_miss_the_slos(bench, serve, every, percent):
    empty = stream(delta("", "stop"), usage(5, 0), DONE)
    ran = bench(serve(lambda request: answer() if request.number % every else empty).url, SLO)
    assert (ran.code, ran.result["slo_met"]) == (1, False)
    assert ran.level["slos"][-1] == {"slo": "errors<1%", "value": percent, "met": False}
    good = ran.level["goodput_per_s"] / ran.level["requests_per_s"]
    assert good == pytest.approx(1 - percent / 100)
    assert "replies were empty" in ran.warnings


@pytest.mark.parametrize(
    ("texts", "finish", "met"),
    [
        (["\n"], "stop", False),
        (["<think>", "\n\n", "</think>"], "stop", False),
        (["\n"], "length", True),
        (["<think>", "</think>", "a"], "stop", True),
    ],
)
def test_white_space_and_bare_tags_are_empty_unless_cut_off(bench, serve, texts, finish, met):
    reply = stream(*map(delta, texts), delta(finish=finish), usage(5, len(texts)), DONE)
    ran = bench(serve(lambda _: reply).url, f"--max-tokens 9 {SLO}")
    assert (ran.code, ran.result["slo_met"]) == (not met, met)


def test_a_usage_far_above_the_text_is_explained(bench, serve):
    reply = stream(*[delta(" something")] * 10, delta(finish="stop"), usage(5, 40), DONE)
    warnings = bench(serve(lambda _: reply).url).warnings
    assert "4 of 4 replies than their text can hold" in warnings
    assert "Give --tokenizer" in warnings


@pytest.mark.parametrize(
    ("load", "met"),
    [
        ("--rate 50 --duration 10m", None),
        ("--concurrency 2 --duration 10m", None),
        ("--concurrency 2 --requests 500", None),
        ("--concurrency 2 --requests-per-user 250", None),
        ("--concurrency 1 --requests 36", True),
    ],
)
def test_a_level_that_the_cap_cut_far_short_does_not_meet_its_slos(bench, serve, load, met):
    ran = bench(serve().url, f"{load} --prompt hi --max-tokens 3 --max-total-tokens 350 {SLO}")
    assert (ran.code, ran.result["slo_met"]) == (not met, met)
    assert "ended at --max-total-tokens" in ran.warnings


def test_a_rate_that_the_cap_ends_before_any_reply_never_reached_its_load(bench, serve):
    options = "--rate 1000 --duration 1h --prompt hi --max-tokens 3 --max-total-tokens 150"
    ran = bench(serve(lambda _: [0.5, *answer()]).url, options)
    assert (ran.code, ran.result["status"]) == (1, "failed")


def test_a_sweep_that_the_cap_ends_is_no_pass_anywhere(bench, serve):
    options = "--concurrency 1,2,4 --requests 50 --max-total-tokens 500 --html report.html"
    ran = bench(serve().url, f"{options} {SLO}")
    assert (ran.code, ran.result["status"], ran.result["slo_met"]) == (1, "failed", None)
    assert "Nothing was measured at 2 users, 4 users" in ran.result["error"]
    assert "NOT SHOWN TO BE MET" in ran.err
    assert told().startswith("Load test failed")
    assert "SLOs not shown to be met" in told()
    assert '<p class="value bad">1 of 3</p>' in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("load", "status"),
    [
        ("--concurrency 1,2 --requests 20", "failed"),
        ("--concurrency 64 --duration 1h", "failed"),
        ("--rate 1000000 --ramp 1h --duration 2h", "failed"),
        ("--concurrency 2 --duration 1h", "completed"),
    ],
)
def test_the_cap_may_set_the_length_only_of_a_lone_level_at_its_load(bench, serve, load, status):
    server = serve(lambda _: [0.2, *answer()] if "64" in load else answer())
    ran = bench(server.url, f"{load} --prompt hi --max-tokens 3 --max-total-tokens 350")
    assert (ran.code, ran.result["status"]) == (status == "failed", status)


def test_a_key_that_comes_back_in_pieces_is_neither_shown_nor_stored(
    bench, serve, tokenrig, monkeypatch
):
    def script(_):
        call = [{"index": 0, "function": {"arguments": part}} for part in (KEY[:7], KEY[7:])]
        thinking = delta(reasoning=f"So {KEY[:3]}"), 0.1, delta(reasoning=f"{KEY[3:]}. ")
        calls = (delta(tool_calls=[part]) for part in call)
        return stream(*thinking, *map(delta, f"{KEY} asks"), *calls, event({"error": "x"}))

    monkeypatch.setenv("KEY", KEY)
    ran, stars = bench(serve(script).url, "--requests 1 --api-key-env KEY --show"), "*" * len(KEY)
    assert f"So {stars}. {stars} asks{stars}[x]" in ran.err
    (row,) = map(
        json.loads, tokenrig("runs", "export", "last", "--format", "jsonl").out.splitlines()
    )
    assert (row["reasoning"], row["text"]) == (f"So {stars}. ", f"{stars} asks")
    assert row["tool_calls"] == stars
    assert KEY[7:] not in row["error_body"]
