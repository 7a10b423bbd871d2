import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import tokenizers

from tests.inference.test_structured_output import new_tokenizer
from tokenrig.core.requests import Generation, RawText
from tokenrig.inference.input_processor import InputProcessor
from tokenrig.inference.messages import Cancel, Submit, Tokenize
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary


def test_a_long_prompt_keeps_nobody_waiting_and_can_be_cancelled(monkeypatch):
    def held(request, prompt, **options):
        if prompt.text != "a":
            began.set()
            assert release.wait(30)
        return read(request, RawText("a"), **options)

    prompt_tokenizer, sent = new_tokenizer(), queue.SimpleQueue()
    read, began, release = prompt_tokenizer.read, threading.Event(), threading.Event()
    monkeypatch.setattr(prompt_tokenizer, "read", held)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    input_processor, long = (
        InputProcessor(prompt_tokenizer, 64, sent.put),
        Generation((RawText("a" * 2**18),)),
    )
    input_processor.take(Submit(1, long))
    assert began.wait(30)
    input_processor.take(Submit(2, long))
    input_processor.take(Submit(3, Generation((RawText("a"),))))
    input_processor.take(Tokenize(4, RawText("a"), True, None))
    assert [sent.get_nowait().id for _ in range(2)] == [3, 4]
    input_processor.take(Cancel(2))
    input_processor.take(Cancel(1))
    release.set()
    items = [input_processor.inbox.get(timeout=30) for _ in range(4)]
    order = [item if isinstance(item, Cancel) else item[0].group.id for item in items]
    assert order == [3, Cancel(2), 1, Cancel(1)]


def test_threads_that_encode_together_each_get_their_own_kind_of_tokens(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"<": 0, "s": 1, ">": 2}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    vocabulary, text = HuggingFaceVocabulary(tmp_path), "<s>" * 500

    def encode(plain):
        if plain:
            return vocabulary.encode_plain(text, first=True)
        return vocabulary.encode(text, add_start=False)

    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(encode, [True, False] * 100))
    assert got == [[0, 1, 2] * 500, [3] * 500] * 100
