"""SmolLM2 under the scheduler, and distilgpt2 as a user serves it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.backends.transformers.reference import Reference, crowd, load, rig_for
from tests.support.server import Server
from tests.support.smol import SMOL
from tokenrig.models.locate import locate

DISTILGPT2 = "distilbert/distilgpt2"
STORY = (
    "The lighthouse stood at the end of a long spit of sand, and its keeper had not seen a ship "
    "for eleven days. On the twelfth he climbed the stairs, trimmed the wick, and wrote in his "
    "book that the wind had turned to the north and the birds had gone."
)


def test_smollm2_equals_generate_alone_and_in_a_mixed_batch():
    generator = load(SMOL, weights="f32", cache_tokens=512)
    story, rig = generator.vocabulary.encode(STORY, add_start=False), rig_for(generator)
    alone = rig.answer(story[30:40], 4, temperature=0)
    records = crowd(rig, lambda length, seed: story[2 * seed :][:length], reply=3)
    assert max(map(len, rig.batches)) >= 3
    Reference(locate(SMOL, "safetensors").folder).check(alone, *records[1:])


@pytest.mark.parametrize("engine", ["native", "llamacpp"])
def test_converted_weights_score_as_transformers_does_in_every_shape_of_prompt(engine):
    folder = locate(SMOL, "safetensors").folder
    reference, tokenizer = Reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    # The first takes two passes, and the second begins as it does.
    texts = [f"{STORY} Snowman ☃. {STORY[::-1]}", STORY[:99] + "<|im_end|>é"]
    ids = list(map(tokenizer.encode, texts))
    with Server(SMOL, "--engine", engine, "--weights", "f16", "--cache-tokens", 1024) as server:
        create = server.client().completions.create
        options = {"model": SMOL, "echo": True, "logprobs": 1, "max_tokens": 0}
        replies = [create(prompt=prompt, **options) for prompt in (texts[0], ids[1], texts, ids)]
        (chunk, _) = create(prompt=texts[1], stream=True, **options)
    choices = [*(choice for reply in replies for choice in reply.choices), chunk.choices[0]]
    expected = list(map(reference.scores, ids))
    for which, choice in zip((0, 1, 0, 1, 0, 1, 1), choices, strict=True):
        scores = choice.logprobs
        assert choice.text == texts[which]
        assert scores.token_logprobs[1:] == pytest.approx(expected[which], abs=0.1)
        assert sum(scores.token_logprobs[1:]) == pytest.approx(expected[which].sum(), rel=0.002)
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    assert replies[3].usage.prompt_tokens_details.cached_tokens == len(ids[0] + ids[1]) - 2


def test_smollm2_is_batched_in_its_own_precision():
    generator = load(SMOL, cache_tokens=512, device="cpu")
    assert (generator.notes, generator.info.slots) == (("bfloat16 weights on cpu",), 32)


def test_distilgpt2_falls_to_transformers_and_equals_generate():
    folder = locate(DISTILGPT2, "safetensors").folder
    reference, tokenizer = Reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [STORY[:14], STORY[:126], STORY[:96], "Paris is"]

    def expected(prompt):
        ids = tokenizer.encode(prompt)
        return tokenizer.decode(reference.generate(ids, 8)[0][len(ids) :])

    with Server(DISTILGPT2, "--cache-tokens", 1024) as server, ThreadPoolExecutor(4) as pool:
        client, options = server.client(), {"model": DISTILGPT2, "max_tokens": 8, "temperature": 0}

        def complete(prompt):
            return client.completions.create(prompt=prompt, **options).choices[0].text

        alone, *together = complete(prompts[0]), *pool.map(complete, prompts)
        messages = [{"role": "system", "content": "A poem"}, {"role": "user", "content": "The sea"}]
        chat = client.chat.completions.create(messages=messages, **options)
        server.wait_for_log("not for native")
        server.wait_for_log("not for llamacpp")
        server.wait_for_log("transformers on the")
        server.wait_for_log("32 slot(s)")
        server.wait_for_log("no chat template")
    assert together == list(map(expected, prompts))
    assert alone == together[0]
    assert chat.choices[0].message.content == expected("A poem\n\nThe sea")
