"""Capabilities are closed by default: an engine refuses every option that it hasn't declared."""

import pytest

from tokenrig.config.engine_specs import ENGINES
from tokenrig.core.capabilities import BASELINE, DERIVED, check_capabilities, supported_sampling
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Generation, RawText, Sampling

PROMPTS = (RawText("Hello"),)


class FutureSampling(Sampling, frozen=True):
    typical_p: float | None = None


class FutureGeneration(Generation, frozen=True):
    watermark: bool = False
    banned_words: list[str] = []


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("option", "generation"),
    [
        ("typical_p", Generation(PROMPTS, FutureSampling(typical_p=0))),
        ("watermark", FutureGeneration(PROMPTS, watermark=True)),
        ("banned_words", FutureGeneration(PROMPTS, banned_words=["delve"])),
    ],
)
def test_a_new_field_is_refused_by_name_until_the_engine_declares_it(engine, option, generation):
    declared = ENGINES[engine].capabilities
    with pytest.raises(InvalidInput, match=f"{engine} engine doesn't support {option}") as raised:
        check_capabilities(generation, engine, declared)
    assert raised.value.param == option
    check_capabilities(generation, engine, declared | {option})


def test_a_new_field_that_is_left_out_needs_nothing():
    check_capabilities(FutureGeneration(PROMPTS, FutureSampling(temperature=1)), "plain", ())


def test_a_neutral_value_needs_nothing():
    check_capabilities(Generation(PROMPTS, Sampling(repetition_penalty=1)), "plain", ())
    with pytest.raises(InvalidInput, match="The plain engine has no such penalty"):
        check_capabilities(Generation(PROMPTS, Sampling(repetition_penalty=1.1)), "plain", ())


def test_advised_sampling_keeps_only_what_the_engine_supports():
    advised = FutureSampling(top_k=20, repetition_penalty=1.1, typical_p=0.9)
    assert supported_sampling(advised, ()) == FutureSampling(top_k=20)
    assert supported_sampling(advised, {"typical_p"}) == FutureSampling(top_k=20, typical_p=0.9)
    assert supported_sampling(Sampling(repetition_penalty=1), ()).repetition_penalty == 1


def test_every_declared_name_exists():
    fields = {*Sampling.__struct_fields__, *Generation.__struct_fields__}
    assert fields >= BASELINE
    for spec in ENGINES.values():
        assert spec.capabilities <= (fields - BASELINE) | DERIVED
