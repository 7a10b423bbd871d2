"""The soak's requests. Each comes with a check that another request's reply would fail."""

import json
import random
import re
import statistics
from collections.abc import Callable
from typing import NamedTuple

from tests.support.faults.strict_replies import PATHS, Choice, read_reply, require
from tests.support.server import Server

MARKER = re.compile(r"zq[0-9]{9}")
_SUBJECTS = (
    "The tide came in over the mud, and the boats rose. ",
    "def total(rows): return sum(row[2] for row in rows)\n",
    "Le chat dort sur le toit, et il pleut encore. ",
    "17, 34, 51, 68, 85, 102, 119, 136; ",
    "WARNING! DISK FULL! DELETE OLD FILES NOW! ",
    "Whisk two eggs with milk, then fry them in butter. ",
)
# In tokens, for each subject: half of a prompt is a prefix that the others share.
_LENGTHS = (30, 30, 60, 60, 400, 700)
_COMMON = "Read this with care. "
_FORCED = 12
# Batching changes rounding, and with 8-bit weights that alone moves logprobs by 0.2.
_MOST_DRIFT = 0.5


class Request(NamedTuple):
    api: str
    kind: str
    body: dict
    check: Callable[[Choice], None]
    marker: str = ""


def body_for(api: str, prompt: str, tokens: int, **more: object) -> dict:
    if api == "responses":
        return {"input": prompt, "max_output_tokens": tokens, **more}
    if api == "completions":
        return {"prompt": prompt, "max_tokens": tokens, **more}
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, **more}


class Traffic:
    def __init__(self, server: Server) -> None:
        """Asks the idle server for the logprobs that it must later repeat under load."""
        self._server = server
        self._letters = {letter: self._tokens(letter)[-1] for letter in "cdefghjkmnpqrstuvwxy"}
        self._prompts = [
            self._repeated(_COMMON, length // 2) + self._repeated(subject, length // 2)
            for subject, length in zip(_SUBJECTS, _LENGTHS, strict=True)
        ]
        self._alone = {
            (form, index): self._ask(api, self._scored(form, api, index)).logprobs[-_FORCED:]
            for form, api in (("chat", "chat"), ("text", "completions"), ("echo", "completions"))
            for index in range(len(self._prompts))
        }
        # The largest mean difference from those.
        self.drift = 0.0

    def draw(self, chance: random.Random) -> Request:
        kinds = (self._tool, self._format, self._letter, self._free, self._logprobs, self._too_long)
        (kind,) = chance.choices(kinds, (3, 3, 3, 3, 6, 1))
        request = kind(chance, f"zq{chance.randrange(10**9):09}")
        request.body["stream"] = chance.random() < 0.7
        if request.api in ("chat", "completions") and "echo" not in request.body:
            request.body["n"] = chance.choice((1, 1, 2, 5))
        return request

    def bulky(self, chance: random.Random) -> Request:
        """A stream that is more than a narrow connection holds."""
        request = self._letter(chance, "", "chat")
        request.body.update(stream=True, n=4, logprobs=True, top_logprobs=20)
        return request

    def _tool(self, chance: random.Random, marker: str) -> Request:
        api, schema = chance.choice(("chat", "responses", "messages")), _schema(marker)
        function = {"name": "note", "parameters": schema}
        once = {"tool_choice": "required", "parallel_tool_calls": False}
        options = {
            "chat": {"tools": [{"type": "function", "function": function}], **once},
            "responses": {"tools": [{"type": "function", **function}], **once},
            "messages": {
                "tools": [{"name": "note", "input_schema": schema}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
        }[api]
        body = body_for(api, f"Note {marker}.", 400, **options)
        return Request(api, "tool", body, lambda got: _holds(got.arguments, marker), marker)

    def _format(self, chance: random.Random, marker: str) -> Request:
        api = chance.choice(("chat", "responses", "messages"))
        kind, schema = {"type": "json_schema"}, {"schema": _schema(marker)}
        options = {
            "chat": {"response_format": kind | {"json_schema": {"name": "note"} | schema}},
            "responses": {"text": {"format": kind | {"name": "note"} | schema}},
            "messages": {"output_config": {"format": kind | schema}},
        }[api]
        body = body_for(api, f"Note {marker}.", 400, **options)
        return Request(api, "format", body, lambda got: _holds(got.text, marker), marker)

    def _letter(self, chance: random.Random, marker: str, api: str | None = None) -> Request:
        api, count = api or chance.choice(list(PATHS)), chance.randint(20, 40)
        letter, token = chance.choice(list(self._letters.items()))
        body = body_for(api, f"Say {marker}.", count, logit_bias={token: 100})

        def check(got: Choice) -> None:
            require(got.text == letter * count, f"{got.text!r} is not {count} of {letter!r}")

        return Request(api, "letter", body, check, marker)

    def _free(self, chance: random.Random, marker: str) -> Request:
        """A trained model repeats the marker that it sees, so it would repeat a stranger's."""
        api = chance.choice(list(PATHS))
        prompt = f"The code is {marker}. Repeat the code. The code is"
        return Request(api, "free", body_for(api, prompt, 32, temperature=0), _anything, marker)

    def _too_long(self, chance: random.Random, marker: str) -> Request:
        api = chance.choice(list(PATHS))
        return Request(api, "too long", body_for(api, f"{marker} " * 2000, 1), _anything, marker)

    def _logprobs(self, chance: random.Random, marker: str) -> Request:
        """The tokens are forced, so their logprobs depend on nothing but what the cache holds."""
        forms = (("chat", "chat"), ("chat", "responses"), ("text", "completions"))
        form, api = chance.choice((*forms, ("echo", "completions")))
        index = chance.randrange(len(self._prompts))
        own = self._alone[form, index]
        others = [v for (f, i), v in self._alone.items() if f == form and i != index]

        def check(got: Choice) -> None:
            require(len(got.logprobs) >= _FORCED, f"only {len(got.logprobs)} logprobs")
            drift, *strangers = (_apart(got.logprobs[-_FORCED:], one) for one in (own, *others))
            self.drift = max(self.drift, drift)
            require(drift < min(strangers), "its logprobs are nearer to another prompt's")
            require(drift < _MOST_DRIFT, f"its logprobs are {drift:.2f} from its prompt's")

        kind = "scoring" if form == "echo" else "logprobs"
        return Request(api, kind, self._scored(form, api, index), check)

    def _scored(self, form: str, api: str, index: int) -> dict:
        if form == "echo":
            return body_for(api, self._prompts[index], 0, echo=True, logprobs=1)
        asked = {"responses": {"top_logprobs": 1}, "chat": {"logprobs": True}}
        options = asked.get(api, {"logprobs": 0}) | {"logit_bias": {self._letters["e"]: 100}}
        return body_for(api, self._prompts[index], _FORCED, **options)

    def _ask(self, api: str, body: dict) -> Choice:
        answer = self._server.ask(PATHS[api], body)
        reply = read_reply(api, answer.status, answer.body, streamed=False)
        require(reply.error is None, f"the idle server failed: {reply.error}")
        return reply.choices[0]

    def _tokens(self, text: str) -> list[int]:
        return self._server.ask("/tokenize", {"prompt": text}).json()["tokens"]

    def _repeated(self, text: str, tokens: int) -> str:
        return text * max(1, tokens // len(self._tokens(text)))


def _schema(marker: str) -> dict:
    code = {"properties": {"code": {"const": marker}}, "required": ["code"]}
    return {"type": "object", **code, "additionalProperties": False}


def _holds(text: str, marker: str) -> None:
    require("".join(text.split()) == json.dumps({"code": marker}, separators=",:"), repr(text))


def _anything(got: Choice) -> None:
    """Every reply is searched for strangers' markers anyway."""


def _apart(one: list[float], other: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(one, other, strict=True))
