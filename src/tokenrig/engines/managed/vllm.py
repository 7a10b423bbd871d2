"""vLLM's OpenAI-compatible server."""

import itertools
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.backends.sizing import MODEST_CACHE
from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.config.settings import Task
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Generation
from tokenrig.core.textfile import read_json_object, read_text
from tokenrig.core.validation import shaped
from tokenrig.engines.managed.client import Ask, Client
from tokenrig.engines.managed.command import Reserved
from tokenrig.engines.managed.grammar_tree import AnyText, Either, GrammarTree, Json, Maybe
from tokenrig.engines.managed.program import (
    MODEL,
    LaunchPlan,
    Program,
    ProgramInfo,
    Templates,
    template_fields,
)
from tokenrig.engines.managed.schema_support import SchemaSupport
from tokenrig.engines.managed.special_tokens import AddedTokens
from tokenrig.models.selection import MODULES
from tokenrig.models.tokenizer_config import ListedToken, read_description
from tokenrig.protocol.upstream.bodies import Fields

# With no limit, a model that doesn't want to write JSON writes blank lines for ever.
_MAX_SPACES = 20

_GIB = 2**30
# Three Python processes, each with PyTorch.
_OWN_MEMORY = 5 * _GIB // 2
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Its processes would otherwise meet on the machine's own address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "PYTHONUNBUFFERED": "1",
    # A file in the working folder must not shadow a library.
    "PYTHONSAFEPATH": "1",
}
_CPU_CACHE = "VLLM_CPU_KVCACHE_SPACE"
_CACHE_FLAGS = ("--kv-cache-memory", "--gpu-memory-utilization", "--device-memory-utilization")
_FORMATS = "date time date-time duration email hostname ipv4 ipv6 uuid uri uri-reference"


def structural_tag(tree: GrammarTree) -> str:
    return json.dumps({"type": "structural_tag", "format": _format(tree)})


def _format(part: GrammarTree) -> Fields:
    match part:
        case str():
            return {"type": "const_string", "value": part}
        case Json(requested):
            limit = {"max_whitespace_cnt": _MAX_SPACES}
            return {"type": "json_schema", "json_schema": requested.schema or True} | limit
        case AnyText(without):
            return {"type": "any_text", "excludes": [without] if without else []}
        case Either(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner):
            return {"type": "star" if part.again else "optional", "content": _format(inner)}
    return {"type": "sequence", "elements": list(map(_format, _flat(part) or [""]))}


def _flat(row: tuple[GrammarTree, ...]) -> list[GrammarTree]:
    """vLLM limits the depth of a tag, which should be left to the schemas."""
    parts = (_flat(part) if isinstance(part, tuple) else [part] for part in row)
    return [part for inner in parts for part in inner if part != ""]


class _Config(msgspec.Struct):
    architectures: list[str] | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    hidden_size: int | None = None
    head_dim: int | None = None

    @property
    def token_bytes(self) -> int:
        heads = self.num_attention_heads or 1
        width = self.head_dim or (self.hidden_size or 0) // heads
        return 4 * (self.num_hidden_layers or 0) * (self.num_key_value_heads or heads) * width


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[ListedToken] = []


class Vllm(Program):
    name = "vllm"
    install = "Install it in a virtual environment of its own (pip install vllm)"
    key_variable = "VLLM_API_KEY"
    socket_flag = "--uds"
    # For the sockets between its own processes, which take requests with no key.
    folder_variable = "VLLM_RPC_BASE_PATH"
    schema_support = SchemaSupport(frozenset(_FORMATS.split()), frozenset({"integer", "number"}))
    chat_flags = (
        *("--tool-call-parser", "--reasoning-", "--structured-outputs-config"),
        *("--default-chat-template-kwargs", "--chat-template-", "--tokenizer"),
    )
    reserved = Reserved(
        "--host --port --uds --root-path --api-key --ssl-keyfile --ssl-certfile --config "
        "--served-model-name --headless --grpc --grpc-port",
        {
            "source": "--model",
            "slots": "--max-num-seqs",
            "context": "--max-model-len",
            "prefix_cache": "--enable-prefix-caching --no-enable-prefix-caching",
            "chat_template": "--chat-template",
            "task": "--runner --task",
            "trust_remote_code": "--trust-remote-code",
        },
        abbreviates=True,
    )

    def plan(self, command: list[str], gpu: bool) -> LaunchPlan:
        assert self.files.original is not None
        settings, folder = self.launch.settings, Path(self.files.original)
        config = self._config = _read_config(folder / "config.json")
        head = next(iter(config.architectures or ()), "")
        headless = head.endswith(("Model", "ForMaskedLM")) and not head.endswith("HeadModel")
        embeds = headless or (folder / MODULES).exists()
        task: Task = settings.task or ("embed" if embeds else "generate")
        arguments = [
            *_naming(command, str(folder)),
            *("--served-model-name", MODEL, "--max-num-seqs", str(settings.slots)),
            "--disable-uvicorn-access-log",
        ]
        if task == "embed":
            arguments += ["--runner", "pooling"]
        else:
            # The model's generation_config.json would change the defaults of sampling.
            arguments += ["--generation-config", "vllm", "--enable-prompt-tokens-details"]
        # Where the model allows it, it is on by default.
        arguments += [] if settings.prefix_cache else ["--no-enable-prefix-caching"]
        arguments += ["--trust-remote-code"] if settings.trust_remote_code else []
        told = read_description(folder)
        self.added_tokens = _read_added_tokens([folder, *self._other_tokenizers()])
        self.templates = Templates(told.chat_template, told.tool_template, told.named_tokens)
        if settings.chat_template is not None:
            source = read_text(Path(settings.chat_template))
            self.templates = Templates(source, None, told.named_tokens)
            arguments += ["--chat-template", settings.chat_template]

        variables, context = dict(_VARIABLES), settings.context
        cache = config.token_bytes * max(MODEST_CACHE, context or 0)
        if settings.env.get(_CPU_CACHE, "").isdecimal():
            cache = int(settings.env[_CPU_CACHE]) * _GIB
        elif not self.was_given(*_CACHE_FLAGS):
            # A build for CPUs would take nine tenths of the machine. Others don't read this.
            cache = (cache // _GIB + 1) * _GIB
            variables[_CPU_CACHE] = str(cache // _GIB)
            if not gpu and (config.max_position_embeddings or 0) > MODEST_CACHE:
                context = context or MODEST_CACHE
        arguments += ["--max-model-len", str(context)] if context else []
        return LaunchPlan(
            task, arguments, variables, _OWN_MEMORY + self.files.weight_bytes + cache, gpu
        )

    async def describe(self, client: Client) -> ProgramInfo:
        model = (await client.call("GET", "models"))["data"][0]
        return ProgramInfo(int(model["max_model_len"]), self._config.vocab_size)

    async def encode_text(self, client: Client, text: str, add_start: bool) -> list[int]:
        body = {"model": MODEL, "prompt": text, "add_special_tokens": add_start}
        return list((await client.call("POST", "/tokenize", body))["tokens"])

    async def encode_chat(self, client: Client, body: Fields) -> list[int]:
        return list((await client.call("POST", "/tokenize", template_fields(body)))["tokens"])

    async def decode(self, client: Client, tokens: tuple[int, ...]) -> str:
        reply = await client.call("POST", "/detokenize", {"model": MODEL, "tokens": tokens})
        return str(reply["prompt"])

    def adapt(self, request: Generation, body: Fields) -> None:
        if body.get("top_p") == 0:
            # It refuses 0, which keeps only the likeliest token.
            body |= {"top_p": 1, "top_k": 1}

    def parses_calls(self) -> bool:
        source = self.templates.for_tools or self.templates.chat
        return self.was_given("--tool-call-parser") and (source is None or "tools" in source)

    def count_tokens(self, body: Fields) -> None:
        body["stream_options"]["continuous_usage_stats"] = True

    async def keep_markup(self, client: Client, format: Format) -> Fields:
        ends = [await self.encode_text(client, end, add_start=False) for end in format.ends]
        return {
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "stop_token_ids": [tokens[0] for tokens in ends if len(tokens) == 1],
        }

    async def constrain(self, ask: Ask, tree: GrammarTree) -> Fields:
        return {"structured_outputs": {"structural_tag": structural_tag(tree)}}

    def stray_tokens(self, format: Format) -> Collection[str]:
        special = self.added_tokens.special
        return [text for text in special if not any(text in m for m in format.markers)]

    def _other_tokenizers(self) -> list[Path]:
        words = (part for word in self.launch.settings.args for part in word.split("=", 1))
        return [Path(value) for flag, value in itertools.pairwise(words) if flag == "--tokenizer"]


def _naming(command: list[str], folder: str) -> list[str]:
    """`vllm serve` takes the model as an argument, and `python -m ...api_server` as a flag."""
    if any("api_server" in Path(word).name for word in command):
        return ["--model", folder]
    return [folder] if "serve" in command[1:] else ["serve", folder]


def _read_config(path: Path) -> _Config:
    raw: dict[str, Any] = read_json_object(path) if path.exists() else {}
    # A model that also sees keeps its language model's sizes apart.
    inner = raw.get("text_config")
    sizes = inner if isinstance(inner, dict) else {}
    return shaped(raw | sizes | {"architectures": raw.get("architectures")}, _Config, path)


def _read_added_tokens(folders: list[Path]) -> AddedTokens:
    listed, special = list[ListedToken](), set[str]()
    for folder in folders:
        told, path = read_description(folder), folder / "tokenizer.json"
        listed += told.added_tokens
        special |= {*told.named_tokens.values(), *told.other_special_tokens}
        try:
            # Decoding into this shape passes over the vocabulary, and keeps none of it.
            source = read_text(path) if path.exists() else "{}"
            listed += msgspec.json.decode(source, type=_TokenizerFile).added_tokens
        except msgspec.DecodeError as error:
            raise InvalidInput(f"Cannot read {path}: {error}. Fetch the model again.") from None
    special |= {token.content for token in listed if token.special}
    return AddedTokens(special | {token.content for token in listed}, special)
