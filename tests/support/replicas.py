"""A server's replicas, as a user sees them."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import answer_on

SHORT = {"prompt": "a", "max_tokens": 8, "ignore_eos": True, "temperature": 0}


def metric(server, name, model):
    """A value for each replica."""
    families = text_string_to_metric_families(server.ask("/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return [s.value for s in samples if s.name == f"tokenrig_{name}" and s.labels["model"] == model]


def begin_endless_stream(server, model):
    """The response, once it has had a token. Its choices take turns at the model's one slot."""
    body = SHORT | {"model": model, "max_tokens": 2000, "n": 128, "stream": True}
    connection = server.send("/v1/completions", body)
    response = connection.getresponse()
    assert response.readline().startswith(b"data: ")
    return response


def error_at_the_end(response):
    with response:
        *_, last, done = response.read().split(b"data: ")
    assert done.strip() == b"[DONE]"
    return json.loads(last)["error"]


def text_on(connection):
    answer = answer_on(connection)
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["text"]
