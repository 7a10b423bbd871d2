"""Chat, text completions and sampling."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.conformance.features.row import feature, refusal, reported
from tests.conformance.subjects import CONTEXT, QUESTION, QUESTION_TOKENS, SLOTS
from tests.support.server import wait_until

# "one, two, three, four," and " five", to SmolLM2.
COUNTING, FIVE = [537, 28, 827, 28, 1296, 28, 1876, 28], 2531
# The chance of that token there, as transformers computes it in float32.
FIVE_CHANCE = 0.43


def text(reply):
    return reply.choices[0].text


@feature
def chat(subject):
    """Chat, with usage"""
    reply = subject.chat(max_tokens=40)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (reply.model, choice.message.role, choice.finish_reason) == ("chat", "assistant", "stop")
    assert reply.usage.prompt_tokens == QUESTION_TOKENS
    assert reply.usage.total_tokens == QUESTION_TOKENS + reply.usage.completion_tokens


@feature
def streaming(subject):
    """Streams that equal the whole reply"""
    whole = subject.chat(max_tokens=5)
    *chunks, last = subject.chat(max_tokens=5, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.content for choice in choices if choice.delta.content is not None]
    assert len(pieces) > 1
    assert all(pieces)
    assert "".join(pieces) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == (
        [],
        QUESTION_TOKENS,
        5,
    )
    assert all(chunk.choices for chunk in subject.chat(max_tokens=2, stream=True))


@feature
def completions(subject):
    """Text completions, 16 tokens by default"""
    reply = subject.complete(max_tokens=openai.omit)
    assert text(reply).startswith(" five, six")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(COUNTING), 16)


@feature
def prompts(subject):
    """Token ids, and several prompts"""
    assert text(subject.complete(COUNTING)) == " five, six"
    reply = subject.complete(
        ["one, two, three, four,", "Monday, Tuesday, Wednesday,"], max_tokens=1
    )
    assert [(c.index, c.text) for c in reply.choices] == [(0, " five"), (1, " Thursday")]
    assert reply.usage.completion_tokens == 2


@feature
def choices(subject):
    """`n`"""
    reply = subject.chat("Tell me a story.", n=3, temperature=1.5, seed=1, max_tokens=6)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) > 1
    chunks = subject.chat(n=2, temperature=1, max_tokens=2, stream=True)
    assert sorted(c.index for chunk in chunks for c in chunk.choices if c.finish_reason) == [0, 1]


@feature
def concurrent(subject):
    """More requests at once than slots"""
    days = {"Monday, Tuesday, Wednesday,": " Thursday", "one, two, three, four,": " five"}
    asked = list(days) * (SLOTS + 1)
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = pool.map(lambda prompt: subject.complete(prompt, max_tokens=1), asked)
    assert list(map(text, replies)) == [days[prompt] for prompt in asked]


@feature
def stop(subject):
    """`stop`"""
    options = {"stop": ["e, si", "never"], "max_tokens": 10}
    (choice,) = subject.complete(**options).choices
    assert (choice.text, choice.finish_reason) == (" fiv", "stop")
    assert "".join(map(text, subject.complete(stream=True, **options))) == " fiv"


@feature
def stop_reason(subject):
    """`stop_reason`"""
    assert subject.complete(stop=["never", "six"], max_tokens=10).choices[0].stop_reason == "six"


@feature
def context(subject):
    """`max_tokens` cut to fit; `context_length_exceeded`"""
    assert text(subject.complete(max_tokens=10 * CONTEXT, stop=",")) == " five"
    assert refusal(subject.chat, "word " * CONTEXT).code == "context_length_exceeded"
    assert refusal(subject.chat, "word " * CONTEXT, stream=True).code == "context_length_exceeded"


@feature
def own_logprob(subject):
    """The chosen token's logprob"""
    logprobs = subject.complete(logprobs=0).choices[0].logprobs
    assert logprobs.tokens == [" five", ",", " six"]
    assert math.exp(logprobs.token_logprobs[0]) == pytest.approx(FIVE_CHANCE, abs=0.05)


@feature
def chat_logprobs(subject):
    """Logprobs in chat, with `top_logprobs`"""
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 4}
    (choice,) = subject.chat(**options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert (len(top), top[0], top) == (3, entry.logprob, sorted(top, reverse=True))
    chunks = [chunk.choices[0].logprobs for chunk in subject.chat(stream=True, **options)]
    assert [e.token for c in chunks if c for e in c.content] == [entry.token for entry in entries]
    assert (
        subject.chat(logprobs=True, max_tokens=1).choices[0].logprobs.content[0].top_logprobs == []
    )


@feature
def text_logprobs(subject):
    """Logprobs in text completions, with alternatives"""
    logprobs = subject.complete(logprobs=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" five", ",", " six"], [0, 5, 6])
    assert [len(top) for top in logprobs.top_logprobs] == [2, 2, 2]
    assert math.exp(logprobs.token_logprobs[0]) == pytest.approx(FIVE_CHANCE, abs=0.05)


@feature
def seed(subject):
    """`seed`"""

    def sample(seed):
        return text(subject.complete("The", temperature=1, seed=seed, max_tokens=4))

    assert sample(1) == sample(1)
    assert len({sample(seed) for seed in range(3)}) > 1


@feature
def untruncated(subject):
    """No top-k or min-p, unless the request, `defaults` or the model's files ask"""
    with ThreadPoolExecutor(SLOTS) as pool:
        replies = pool.map(
            lambda seed: subject.complete("The", temperature=2, seed=seed, max_tokens=1), range(50)
        )
    assert len(set(map(text, replies))) > 40


@feature
def truncation(subject):
    """`top_p`, `top_k`, `min_p`"""
    for narrow in ({"top_p": 0.001}, {"top_k": 1}, {"min_p": 0.999}):
        assert text(subject.complete(temperature=2, seed=1, extra_body=narrow)) == " five, six"


@feature
def penalties(subject):
    """`frequency_penalty`, `presence_penalty`"""
    rut = {"prompt": " ".join(["cat dog"] * 5), "max_tokens": 6}
    assert text(subject.complete(**rut)) == " dog" * 6
    assert text(subject.complete(frequency_penalty=2, **rut)) != " dog" * 6
    drawn, put_off = (subject.complete("x = 100", presence_penalty=p) for p in (-2, 2))
    assert text(drawn) == "000" != text(put_off)


@feature
def repetition_penalty(subject):
    """`repetition_penalty`"""
    rut, penalty = " ".join(["cat dog"] * 5), {"repetition_penalty": 2}
    assert text(subject.complete(rut, max_tokens=6, extra_body=penalty)) != " dog" * 6


@feature
def logit_bias(subject):
    """`logit_bias`"""
    assert text(subject.complete("The", logit_bias={FIVE: 100})) == " five" * 3
    assert text(subject.complete(logit_bias={FIVE: -100}, max_tokens=1)) != " five"


@feature
def ignore_eos(subject):
    """`ignore_eos`"""
    reply = subject.chat(max_tokens=16, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


@feature
def template_options(subject):
    """`chat_template_kwargs`"""
    options = {"chat_template_kwargs": {"preamble": "one, two,"}}
    assert subject.chat(max_tokens=1, extra_body=options).usage.prompt_tokens == QUESTION_TOKENS + 4


@feature
def cached_tokens(subject):
    """Prefix reuse, shown in `cached_tokens`"""
    prompt = "again and " * 80
    first, second = (subject.complete(prompt + end, max_tokens=1).usage for end in "ab")
    assert reported(first, "prompt_tokens_details").cached_tokens < 8
    assert 128 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


@feature
def timings(subject):
    """`timings`"""
    given = subject.chat().timings
    assert given.keys() == {"queue_ms", "prefill_ms", "decode_ms"}
    assert min(given["prefill_ms"], given["decode_ms"]) > 0


@feature
def disconnect(subject):
    """A disconnect stops the work"""
    family = psutil.Process((subject.origin or subject.server).process.pid).children(True)

    def at_rest():
        before = sum(process.cpu_times().user for process in family)
        time.sleep(0.3)
        return sum(process.cpu_times().user for process in family) - before < 0.03

    endless = {"max_tokens": CONTEXT - 100, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [subject.complete(str(i), **endless) for i in range(SLOTS)]
    for stream in streams:
        next(stream)
    for stream in streams:
        stream.close()
    # The work that was left would take minutes.
    assert text(subject.complete(timeout=30)) == " five, six"
    wait_until(at_rest, timeout=30)


@feature
def tokenize(subject):
    """`/tokenize`, `/detokenize`"""

    def post(path, **body):
        return subject.client.post(subject.server.url + path, cast_to=object, body=body)

    tokenized = post("/tokenize", model="chat", prompt="one, two, three, four,")
    assert (tokenized["tokens"], tokenized["max_model_len"]) == (COUNTING, CONTEXT)
    assert post("/detokenize", model="chat", tokens=COUNTING)["prompt"] == "one, two, three, four,"
    messages = [{"role": "user", "content": QUESTION}]
    assert post("/tokenize", model="chat", messages=messages)["count"] == QUESTION_TOKENS
