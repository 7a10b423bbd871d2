import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import BERT_CONTEXT, BERT_TOKENS, write_tiny_encoder, write_tiny_gguf
from tokenrig.models.locate import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A cat sleeps on the mat.",
    "a",
    "Überraschung! 你好 🙂 [SEP]\0",
    "def f(x):\n\treturn x + 1",
    "Rivers run to the sea, and the sea is never full. " * 12,
    " ",
    "https://example.invalid/picture.png",
]
POISON = 50


@pytest.fixture(scope="module")
def library():
    torch.set_num_threads(1)
    return SentenceTransformer(locate(MINILM, "safetensors").folder, local_files_only=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """MiniLM is left to `auto`. `tiny` and `writer` are GGUF."""
    folder = tmp_path_factory.mktemp("models")
    config = f"""
        [models.minilm]
        source = "{MINILM}"
        truncate = true
        allow_token_ids = true
        [models.tiny]
        source = "{write_tiny_encoder(folder / "tiny.gguf", poison=POISON)}"
        cache_tokens = 512
        allow_token_ids = true
        [models.usual]
        source = "{folder / "tiny.gguf"}"
        [models.writer]
        source = "{write_tiny_gguf(folder / "writer.gguf", "plain")}"
        pooling = "mean"
    """
    with Server(config=config) as running:
        yield running


def embed(server, model, inputs, **options):
    reply = server.client().embeddings.create(model=model, input=inputs, **options)
    assert [row.index for row in reply.data] == list(range(len(reply.data)))
    return np.array([row.embedding for row in reply.data])


def test_minilms_vectors_are_the_librarys_alone_and_in_any_batch(server, library):
    wanted = library.encode(TEXTS)
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        at_once = np.vstack(list(pool.map(lambda text: embed(server, "minilm", text), TEXTS)))
    alone = np.vstack([embed(server, "minilm", text) for text in TEXTS])
    for got in (alone, at_once, embed(server, "minilm", TEXTS)):
        assert (got * wanted).sum(axis=1).min() >= 0.9999
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_langchains_token_ids_are_refused_with_both_remedies(server):
    """Its default is to send what OpenAI's tokenizer makes of a text."""
    with pytest.raises(openai.BadRequestError) as refused:
        embed(server, "usual", [[32, 84], [70]])
    assert refused.value.code == "token_ids_not_allowed"
    assert "check_embedding_ctx_length=False" in refused.value.message
    assert "allow_token_ids = true" in refused.value.message
    address = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "usual"}
    theirs = OpenAIEmbeddings(**address, check_embedding_ctx_length=False).embed_query("a cat")
    np.testing.assert_allclose(theirs, embed(server, "usual", "a cat")[0], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "field", "done", "refused"),
    [
        ("usual", "embd_normalize", 2, 1),
        ("usual", "normalize", True, False),
        ("usual", "truncate", False, True),
        ("minilm", "truncate", "END", "START"),
        ("minilm", "truncate_prompt_tokens", -1, 5),
        ("usual", "input_type", "", "query"),
    ],
)
def test_another_servers_field_may_ask_only_for_what_is_done(server, model, field, done, refused):
    body = {"model": model, "input": "a cat"}
    assert server.ask("/v1/embeddings", body | {field: done}).status == 200
    assert server.ask("/v1/embeddings", body | {field: refused}).error["param"] == field


def test_a_gguf_file_gets_the_tokens_of_its_original(server):
    """WordPiece gives up on a word of over 100 letters. llama.cpp's own tokenizer does not."""
    tokens = server.ask("/tokenize", {"model": "usual", "prompt": "a" * 101}).json()["tokens"]
    assert tokens == [BERT_TOKENS.index(name) for name in ("[CLS]", "[UNK]", "[SEP]")]


def test_a_long_text_is_cut_as_the_library_cuts_it(server, library):
    text = " ".join(map(str, range(400)))
    reply = server.client().embeddings.create(model="minilm", input=text)
    np.testing.assert_allclose(reply.data[0].embedding, library.encode(text), atol=1e-5)
    assert reply.usage.prompt_tokens == 256


@pytest.mark.parametrize("model", ["minilm", "tiny"])
def test_a_texts_tokens_give_its_vector_and_its_usage(server, model):
    tokens = server.ask("/tokenize", {"model": model, "prompt": "two cats"}).json()["tokens"]
    reply = server.client().embeddings.create(model=model, input=["two cats"] * 2)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 2 * len(tokens)
    np.testing.assert_allclose(embed(server, model, tokens)[0], reply.data[1].embedding, atol=1e-3)
    bare = {"model": model, "prompt": "two cats", "add_special_tokens": False}
    assert server.ask("/tokenize", bare).json()["tokens"] == tokens[1:-1]
    back = server.ask("/detokenize", {"model": model, "tokens": tokens[1:-1]})
    assert back.json() == {"prompt": "two cats"}


@pytest.mark.parametrize("model", ["minilm", "tiny"])
def test_dimensions_gives_the_start_of_the_vector_at_unit_length(server, model):
    (whole,), (start,) = embed(server, model, "cat"), embed(server, model, "cat", dimensions=8)
    assert np.linalg.norm(whole) == pytest.approx(1)
    np.testing.assert_allclose(start, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


def test_the_largest_request_comes_back_in_order_in_both_encodings(server):
    inputs = [[10 + index % 7] * (1 + index % 7) for index in range(2048)]
    floats = embed(server, "tiny", inputs, encoding_format="float")
    body = {"model": "tiny", "input": inputs[:7], "encoding_format": "base64"}
    packed = server.ask("/v1/embeddings", body).json()["data"]
    rows = np.array([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in packed])
    assert ((floats @ rows.T).argmax(axis=1) == np.arange(2048) % 7).all()
    assert (floats[:7] * rows).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_the_openapi_document_is_true_of_the_route(server, encoding):
    document = server.ask("/openapi.json").json()
    operation = document["paths"]["/v1/embeddings"]["post"]
    body = {"model": "tiny", "input": ["a", "b"], "encoding_format": encoding, "dimensions": 4}
    reply = server.ask("/v1/embeddings", body).json()
    for value, part in ((body, operation["requestBody"]), (reply, operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ({"input": ["a", "b " * BERT_CONTEXT]}, 400, "context_length_exceeded", "input 1 has 130"),
        ({"input": [[5], [10**6]]}, 400, None, "Input 1 holds the token id"),
        ({"input": "a", "dimensions": 33}, 400, None, "at most 32"),
        ({"input": [[5], [POISON], [6]]}, 500, None, "input 1. Its vector is not finite"),
        ({"input": "a", "model": "writer"}, 400, "wrong_task", "Name an embedding model"),
    ],
    ids=["long", "token", "dimensions", "nan", "task"],
)
def test_what_cannot_be_embedded_is_an_error_and_the_model_goes_on(
    server, body, status, code, words
):
    answer = server.ask("/v1/embeddings", {"model": "tiny"} | body)
    assert (answer.status, answer.error["code"]) == (status, code)
    assert words in answer.error["message"]
    assert embed(server, "tiny", "a").shape == (1, 32)


def test_settings_of_the_other_task_are_noted(server):
    with pytest.raises(openai.BadRequestError, match="embedding model"):
        server.client().completions.create(model="tiny", prompt="a")
    server.client().completions.create(model="writer", prompt="a", max_tokens=1)
    server.wait_for_log("tiny: without effect on an embedding model: cache_tokens")
    server.wait_for_log("writes text (see task): pooling")


def test_a_small_request_passes_a_huge_one_which_ends_when_its_client_leaves(server):
    def requests():
        lines = server.ask("/metrics").body.decode().splitlines()
        gauges = ("tokenrig_sequences_running{", "tokenrig_sequences_waiting{")
        return sum(float(x.split()[-1]) for x in lines if x.startswith(gauges) and "minilm" in x)

    huge = server.send("/v1/embeddings", {"model": "minilm", "input": ["word " * 250] * 2048})
    with contextlib.closing(huge):
        wait_until(requests)
        assert embed(server, "minilm", "a").shape == (1, 384)
        assert requests() == 1
    # The whole of it would take minutes.
    wait_until(lambda: not requests(), timeout=20)


def test_a_worker_loads_no_pickle_that_an_index_names(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "num_hidden_layers": 1}')
    torch.save({"pooler.dense.bias": torch.zeros(768)}, tmp_path / "part.bin")
    index = {"metadata": {}, "weight_map": {"pooler.dense.bias": "part.bin"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with Server(config=f'[models.m]\nsource = "{tmp_path}"') as server:
        answer = server.ask("/v1/embeddings", {"model": "m", "input": "a"})
    assert answer.status == 503
    assert "part.bin is pickled" in answer.error["message"]
