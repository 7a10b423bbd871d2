"""Recognizes columns and keys by name. In each list, an earlier name wins over a later one."""

import functools
import re
from collections import Counter
from collections.abc import Iterable

import msgspec

CONVERSATIONS = ("conversations", "conversation")
# These are also common as the title above a table.
PLURALS = ("prompts", "questions", "inputs")
TEXTS = ("prompt", "userprompt", "prompttext", "instruction", "question", "query", "text", "input")
_OTHER_TEXTS = ("inputtext", "textinput", "content")
PROMPTS = ("messages", *CONVERSATIONS, "turns", *TEXTS, *_OTHER_TEXTS, *PLURALS)
# Columns with a passage of text that the prompt is about.
CONTEXTS = ("context", "contexts")
SYSTEM = ("system", "systemprompt", "systemmessage")
LIMITS = ("maxcompletiontokens", "maxtokens", "maxoutputtokens", "maxnewtokens")
OUTPUT_LENGTHS = (
    *LIMITS,
    *("outputtokens", "outputlength", "outputlen", "outputtokenscount", "expectedoutputlen"),
    *("completiontokens", "generatedtokens", "responsetokens", "numdecodetokens", "osl"),
)
INPUT_LENGTHS = (
    *("inputtokens", "inputlength", "inputlen", "prompttokens", "promptlength", "promptlen"),
    *("prompttokenscount", "contexttokens", "requesttokens", "numprefilltokens", "isl"),
)
_MOMENTS = (
    *("timestamp", "arrivaltime", "arrivedat", "arrival", "time", "ts", "t", "at", "offset"),
    *("starttime", "createdat", "datetime", "date"),
)
_UNITS: dict[str, float | None] = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1),
    **dict.fromkeys(("ms", "millis", "milliseconds"), 10**3),
    "us": 10**6,
    "ns": 10**9,
    "days": 1 / 86_400,
    **dict.fromkeys(("", "utc")),
}
# For each name of a time column, its units per second, or None if the name gives no unit.
TIMES = {moment + unit: per_s for moment in _MOMENTS for unit, per_s in _UNITS.items()}
# A column with one of these names may hold something other than arrival times.
VAGUE_TIMES = {moment + unit for moment in ("time", "t", "offset") for unit in _UNITS} - {"ts"}

# Request fields, each with the type that a table's cell must be converted to.
FIELDS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), float),
    **dict.fromkeys(("n", "seed", "top_k", "top_logprobs", "min_tokens", "dimensions"), int),
    **dict.fromkeys(("ignore_eos", "parallel_tool_calls", "logprobs"), bool),
    **dict.fromkeys(("continue_final_message", "add_generation_prompt"), bool),
    **dict.fromkeys(("tools", "functions"), list),
    **dict.fromkeys(("response_format", "logit_bias", "chat_template_kwargs"), dict),
    **dict.fromkeys(("tool_choice", "function_call", "stop", "reasoning_effort"), str),
    **dict.fromkeys(("encoding_format", "suffix", "prompt_cache_key"), str),
}
# Columns of metadata ("labels"), which nobody expects to be sent.
_LABELS = {
    *("", "id", "idx", "index", "unnamed0", "indexlevel0", "customid", "questionid", "promptid"),
    *("requestid", "method", "url", "name", "title", "category", "source", "language", "label"),
    *("tags", "notes", "comment", "metadata", "totaltokens", "logtype"),
    *("chatid", "parentchatid", "type", "turn"),
}
# These are probably labels too. They don't stop a run, but a warning lists them, since their names
# are less conclusive.
_LIKELY_LABELS = {
    *("key", "no", "categories", "lang", "labels", "tag", "note", "comments", "remarks", "meta"),
    *("kind", "class", "classes", "allclasses", "group", "cluster", "task", "subject", "topic"),
    *("domain", "subdomain", "dataset", "datasource", "subset", "split", "origin", "difficulty"),
    *("level", "length", "grade", "rating", "score", "sentiment", "intent", "status", "author"),
    *("generator", "license", "version", "finishreason", "endtime", "updatedat", "country"),
    *("region", "priority", "entrypoint", "act", "avatarurl", "useragent", "servicetier"),
}
# These are labels in some datasets, and the text to work on or the instruction in others.
LABELS_IF_TERSE = {
    *("task", "user", "session", "tenant", "org", "organization", "team", "project", "app"),
    *("account", "customer", "client", "ip", "hashedip", "state", "env", "environment"),
    *("provider", "endpoint", "route", "host"),
}
_LABEL_ENDINGS = ("id", "ids", "label", "type", "category", "name", "language", "hash")
# Reference answers. Only whole names match, since a `student_answer` or a `tool_output` may be what
# the prompt is about.
_PLAIN_ANSWERS = {"output", "answer", "response", "completion", "reference"}
_ANSWERS = {
    *_PLAIN_ANSWERS,
    *("outputs", "answers", "responses", "completions", "solution", "solutions", "target"),
    *("targets", "reply", "chosen", "rejected", "gold", "ideal", "expected", "groundtruth"),
    *("groundtruths", "rationale", "explanation", "outputtext", "responsetext", "answertext"),
    *("answerkey", "bestanswer", "correctanswer", "correctanswers", "incorrectanswers"),
    *("bestincorrectanswer", "finalanswer", "longanswer", "goldanswer", "goldanswers"),
    *("idealanswer", "expectedanswer", "expectedoutput", "expectedresponse", "referenceanswer"),
    *("referenceoutput", "referenceresponse", "referencesolution", "canonicalsolution"),
}
_UNREMARKABLE = _LABELS | _PLAIN_ANSWERS
# Columns that well-known datasets keep for grading or as labels. Each key is a column that
# identifies a dataset: HumanEval, MBPP, IFEval, WildChat, TruthfulQA and BillSum. In other
# datasets, the same names may be input.
_NOT_INPUT_BESIDE = {
    "entrypoint": ("test",),
    "testlist": (
        *("code", "test", "testlist", "testsetupcode", "testimports", "challengetestlist"),
        "sourcefile",
    ),
    "instructionidlist": ("instructionidlist", "kwargs"),
    "hashedip": ("header", "state"),
    "bestanswer": ("source",),
    "text": ("summary",),
}
EXPECTED = "prompt, text, question, input, instruction, messages, conversations, turns or body"


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Normalizes a name, so that `Max Tokens`, `maxTokens` and `max_tokens` are the same."""
    return re.sub(r"[\W_]", "", name.casefold())


_FIELD_NAMES = {plain(name): name for name in FIELDS}
# Naming one of these in --columns changes nothing: it keeps its meaning.
_SETTINGS = {
    *(*SYSTEM, *OUTPUT_LENGTHS, *INPUT_LENGTHS, *TIMES, *_FIELD_NAMES),
    *("hashids", "blocksize"),
}
_KNOWN = {*_SETTINGS, *PROMPTS, *CONTEXTS, "body"}


def is_label(name: str) -> bool:
    listed = name in _LABELS or name in _LIKELY_LABELS or name in LABELS_IF_TERSE
    return listed or name.endswith(_LABEL_ENDINGS)


def is_answer(name: str) -> bool:
    return name in _ANSWERS


class Layout(msgspec.Struct, frozen=True):
    """A row's keys, as the file spells them, sorted by meaning. Rows mostly share one."""

    # `keys` maps normalized names to the file's spellings, and `names` is the reverse.
    keys: dict[str, str]
    names: dict[str, str]
    # The keys that --columns names. If there are any, all of `prompts` are sent, and not just the
    # first.
    chosen: list[str]
    prompts: list[str]
    contexts: list[str]
    systems: list[str]
    output_lengths: list[str]
    input_lengths: list[str]
    times: list[str]
    # Request fields, from the file's spelling to the API's.
    fields: dict[str, str]
    # Keys that are not read, and are not certain to be labels or reference answers.
    unknown: list[str]
    # Keys that are never sent, and those of them that the user may have meant as input.
    unread: list[str]
    maybe_input: list[str]
    repeated: list[str]

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(spellings: tuple[str, ...], columns: tuple[str, ...] = ()) -> "Layout":
        """`columns` are the normalized names that --columns gives."""
        names = {key: plain(key) for key in spellings}
        keys = {name: key for key, name in names.items()}
        counts = Counter(names[key] for key in spellings)

        def among(wanted: Iterable[str]) -> list[str]:
            return [keys[name] for name in wanted if name in keys]

        chosen = among(columns)
        known = {*_KNOWN, *columns} if columns else _KNOWN
        unread = [key for key, name in names.items() if name not in known]
        exempt = _ANSWERS.union(*(each for mark, each in _NOT_INPUT_BESIDE.items() if mark in keys))
        return Layout(
            keys,
            names,
            chosen,
            [key for key in chosen if names[key] not in _SETTINGS] if chosen else among(PROMPTS),
            [] if chosen else among(CONTEXTS),
            among(SYSTEM),
            among(OUTPUT_LENGTHS),
            among(INPUT_LENGTHS),
            among(TIMES),
            {keys[name]: field for name, field in _FIELD_NAMES.items() if name in keys},
            [key for key in unread if names[key] not in _UNREMARKABLE],
            unread,
            [key for key in unread if names[key] not in exempt],
            [key for key, name in names.items() if name in known and counts[name] > 1],
        )


def is_read(key: str) -> bool:
    return plain(key) in _KNOWN or plain(key) == "url"
