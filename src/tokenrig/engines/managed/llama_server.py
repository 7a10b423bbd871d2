"""llama.cpp's own server."""

import asyncio
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.backends.sizing import fit_gguf_cache, gpu_share, spare_across
from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.config.machine import available_memory
from tokenrig.config.settings import Task
from tokenrig.core.errors import CannotRun, InvalidInput, TokenrigError, unsupported
from tokenrig.core.requests import Generation, NamedTool
from tokenrig.core.textfile import read_text
from tokenrig.engines.managed.client import Ask, Client
from tokenrig.engines.managed.command import Reserved, inherited_environment
from tokenrig.engines.managed.gbnf import Grammars
from tokenrig.engines.managed.grammar_tree import GrammarTree
from tokenrig.engines.managed.program import (
    LaunchPlan,
    Program,
    ProgramInfo,
    Templates,
    template_fields,
)
from tokenrig.engines.managed.replies import Reply, ReplyInParts
from tokenrig.engines.managed.schema_support import SchemaSupport
from tokenrig.engines.managed.special_tokens import AddedTokens
from tokenrig.models.gguf_file import Array, read_gguf
from tokenrig.models.gguf_kv_size import CacheShape, cache_shape
from tokenrig.protocol.upstream.bodies import Fields

_OWN_MEMORY = 128 * 2**20
# An input to embed must fit in one batch, whose buffers grow with its square.
_MODEST_EMBEDDING = 2048
# It takes each of these that it isn't given from the model's file, from /etc/llama.cpp/config.ini
# or from defaults of its own. The place of temperature among its samplers differs too.
_SAMPLING = (
    *("--temp", "1", "--top-k", "0", "--top-p", "1", "--min-p", "0", "--repeat-penalty", "1"),
    *("--repeat-last-n", "64", "--presence-penalty", "0", "--frequency-penalty", "0"),
    *("--mirostat", "0", "--xtc-probability", "0", "--typical", "1", "--top-nsigma", "-1"),
    *("--dry-multiplier", "0", "--dynatemp-range", "0"),
    *("--samplers", "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"),
)
# No SentencePiece vocabulary joins this character to the next.
_UNJOINED = "\U0010fffd"
_MODALITIES = {"image_url": "vision", "input_audio": "audio", "input_video": "video"}
# GGUF's numbers for the unknown token and control tokens, and for other added tokens.
_SPECIAL_TYPES, _USER_DEFINED = (2, 3), 4
# llama.cpp takes many such tokens for control tokens, whatever type the file gives them.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>")


class _Shape(msgspec.Struct, rename=lambda name: name.replace("__", ".")):
    """Under the architecture's name."""

    context_length: int
    block_count: int
    pooling_type: int = 0
    attention__causal: bool = True


class LlamaServer(Program):
    name = "llama-server"
    install = "Install llama.cpp (brew install llama.cpp, or conda-forge's llama.cpp)"
    key_variable = "LLAMA_API_KEY"
    socket_flag = "--host"
    # It would read a config.ini there, which is meant for the user's other uses of llama.cpp.
    folder_variable = "XDG_CONFIG_HOME"
    # Recent versions answer /slots in the middle of a step, even one that hangs.
    step_route = "/lora-adapters"
    names_stop = False
    schema_support = SchemaSupport(
        frozenset({"date", "time", "date-time", "uuid"}), frozenset({"integer"})
    )
    chat_flags = (
        *("--reasoning", "-rea", "--think", "--chat-template", "--skip-chat-parsing"),
        *("--no-jinja", "--prefill-assistant"),
    )
    has_parsers = True
    reserved = Reserved(
        "--host --port --reuse-port --api-prefix --api-key --api-key-file --ssl-key-file "
        "--ssl-cert-file --connect --connect-code",
        {
            "source": "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr "
            "--docker-repo --models-dir --models-preset",
            "slots": "-np --parallel --n-parallel",
            "cache_tokens": "-c --ctx-size",
            "threads": "-t --threads",
            "gpu_layers": "-ngl --gpu-layers --n-gpu-layers",
            "chat_template": "--chat-template-file",
            "task": "--embedding --embeddings --rerank --reranking",
        },
        variable_prefix="LLAMA_ARG_",
    )

    def plan(self, command: list[str], gpu: bool) -> LaunchPlan:
        settings, shape = self.launch.settings, self._read_shape()
        embeds = shape.pooling_type > 0 or not shape.attention__causal
        task: Task = settings.task or ("embed" if embeds else "generate")
        gpu_free = self._free_gpu_memory(command) if gpu and settings.gpu_layers != 0 else 0
        (self._context, self._cache, _), cache_bytes = fit_gguf_cache(
            cache_shape(self._file) if shape.attention__causal else CacheShape(0, 0, 0, 0),
            # It keeps no sequence beyond its slots.
            msgspec.structs.replace(settings, prefix_cache=False),
            value_bytes=2,
            model_context=shape.context_length,
            spare_memory=self._spare_for_cache(gpu_free, shape.block_count),
            on_gpu=bool(gpu_free),
        )
        # It keeps finished prompts in a second cache, of 8 GiB unless told otherwise.
        saved = cache_bytes if settings.prefix_cache and task == "generate" else 0
        arguments = [
            *("--model", self.files.gguf, "--offline", "--no-webui", "--kv-unified"),
            *("--parallel", settings.slots, "--ctx-size", self._cache),
            *("--cache-ram", -(-saved // 2**20)),
            *("--threads", settings.threads or self.launch.threads),
        ]
        if task == "embed":
            self._context = settings.context or min(self._context, _MODEST_EMBEDDING)
            arguments += ["--embeddings", "--batch-size", self._context]
            arguments += ["--ubatch-size", self._context]
            self._open_wordpiece()
            if shape.pooling_type <= 0:
                arguments += ["--pooling", "last" if shape.attention__causal else "mean"]
        else:
            arguments += ["--jinja", "--no-prefill-assistant", "--no-context-shift", *_SAMPLING]
        if settings.gpu_layers is not None:
            arguments += ["--gpu-layers", settings.gpu_layers]
        if settings.chat_template is not None:
            read_text(Path(settings.chat_template))
            arguments += ["--chat-template-file", settings.chat_template]
        memory = _OWN_MEMORY + self.files.weight_bytes + cache_bytes + saved
        usual = shape.context_length if task == "generate" else None
        return LaunchPlan(task, list(map(str, arguments)), {}, memory, bool(gpu_free), usual)

    async def describe(self, client: Client) -> ProgramInfo:
        self._props: dict[str, Any] = await client.call("GET", "/props")
        chat, tools = (self._props.get(f"chat_template{end}") or None for end in ("", "_tool_use"))
        named = {name: self._props.get(name, "") for name in ("bos_token", "eos_token")}
        self.templates = Templates(chat, tools, named)
        # Where this stands in a prompt, it puts an image. Older versions always use the same one.
        marker = self._props.get("media_marker") or "<__media__>"
        self.added_tokens.special.update(filter(None, (marker, *named.values())))
        self._grammars = Grammars()
        model = (await client.call("GET", "models"))["data"][0]
        self._context = min(self._context, self._props["default_generation_settings"]["n_ctx"])
        return ProgramInfo(self._context, model["meta"]["n_vocab"], self._cache)

    async def encode_text(self, client: Client, text: str, add_start: bool) -> list[int]:
        if self.vocabulary is not None:
            return await asyncio.to_thread(self.vocabulary.encode, text, add_start=add_start)
        body = {"content": text, "add_special": add_start, "parse_special": True}
        return list((await client.call("POST", "/tokenize", body))["tokens"])

    async def encode_chat(self, client: Client, body: Fields) -> list[int]:
        try:
            rendered = await client.call("POST", "/apply-template", template_fields(body))
        except TokenrigError as error:
            if error.status != 500:
                raise
            refusal = f"llama-server rejected these messages: {error.message}"
            raise InvalidInput(refusal, param="messages") from None
        # It takes the template's start token off, and adds its own.
        return await self.encode_text(client, rendered["prompt"], add_start=True)

    async def decode(self, client: Client, tokens: tuple[int, ...]) -> str:
        text = str((await client.call("POST", "/detokenize", {"tokens": tokens}))["content"])
        return text.removeprefix(" ") if self._prefixes_space else text

    def adapt(self, request: Generation, body: Fields) -> None:
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
            body["repeat_last_n"] = self._context if body["repeat_penalty"] != 1 else 64
        if "top_k" in body:
            body["top_k"] = max(body["top_k"], 0)
        if request.top_logprobs is not None:
            # It takes 0 for no logprobs at all, and none for 20.
            body["top_logprobs" if "messages" in body else "logprobs"] = request.top_logprobs or 1
        if (wanted := request.json_format()) is not None:
            # Some versions enforce nothing for a schema that is empty or left out.
            schema = wanted.schema or {"type": "object"}
            body["response_format"] = {"type": "json_object", "schema": schema}
        if not self.launch.settings.prefix_cache:
            body["cache_prompt"] = False
        if request.tools and request.tool_choice != "none":
            self._adapt_tools(request, body)
        self._check_media(body)

    def reply(self, route: str, body: Fields, prompt_tokens: int, *, open_ended: bool) -> Reply:
        limit = body["max_tokens"]
        if "prompt" in body:
            share = max(self._cache // self.launch.settings.slots, 1)
            return ReplyInParts(_sparing_prompt(body), share if open_ended else limit, self._encode)
        # A reply on the chat route can't be continued, and the tokens of media can't be counted.
        media = any(isinstance(message["content"], list) for message in body["messages"])
        return Reply(route, body, self._context if media else prompt_tokens + limit)

    def parses_calls(self) -> bool:
        offered = self._props.get("chat_template_caps", {})
        return any(offered.get(name, True) for name in ("supports_tools", "supports_tool_calls"))

    def count_tokens(self, body: Fields) -> None:
        body["timings_per_token"] = True

    async def keep_markup(self, client: Client, format: Format) -> Fields:
        body = {"content": "\n".join(sorted(format.markers)), "with_pieces": True}
        tokens = (await client.call("POST", "/tokenize", body | {"parse_special": True}))["tokens"]
        pieces = {token["piece"] for token in tokens if isinstance(token["piece"], str)}
        return {"preserved_tokens": sorted(pieces), "stop": list(format.ends)}

    async def constrain(self, ask: Ask, tree: GrammarTree) -> Fields:
        return {"grammar": await self._grammars.of(tree, ask)}

    async def _encode(self, client: Client, text: str) -> list[int]:
        if not self._prefixes_space:
            return await self.encode_text(client, text, add_start=False)
        before = await self.encode_text(client, _UNJOINED, add_start=False)
        return (await self.encode_text(client, _UNJOINED + text, add_start=False))[len(before) :]

    def _adapt_tools(self, request: Generation, body: Fields) -> None:
        if request.top_logprobs is not None:
            raise unsupported("logprobs", "llama-server gives none when it parses calls itself.")
        if isinstance(choice := request.tool_choice, NamedTool):
            # It would read a named tool as "auto".
            body["tools"] = [t for t in body["tools"] if t["function"]["name"] == choice.name]
            body["tool_choice"] = "required"

    def _check_media(self, body: Fields) -> None:
        for i, message in enumerate(body.get("messages", ())):
            parts = message["content"]
            for j, part in enumerate(parts if isinstance(parts, list) else ()):
                modality = _MODALITIES.get(part["type"])
                if modality and not self._props.get("modalities", {}).get(modality):
                    remedy = f'The model has no {modality}. Give args = ["--mmproj", "FILE"].'
                    raise unsupported(f"messages[{i}].content[{j}]", remedy)

    def _free_gpu_memory(self, command: list[str]) -> int:
        """0 if this build of the program sees no GPU."""
        environment = inherited_environment(os.environ, command[0]) | self.launch.settings.env
        try:
            listed = subprocess.run(
                [*command, "--list-devices"], env=environment, capture_output=True, timeout=60
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            # Starting it will fail too, and say why.
            return 0
        return sum(map(int, re.findall(rb"(\d+) MiB free\)", listed))) * 2**20

    def _spare_for_cache(self, gpu_free: int, layers: int) -> int:
        if not gpu_free:
            return self.spare_memory()
        share, weights = gpu_share(self.launch.settings, layers), self.files.weight_bytes
        host = available_memory() - weights * (1 - share)
        spare = spare_across(share, gpu_spare=gpu_free - weights * share, host_spare=host)
        return min(spare, (self.launch.memory_limit or sys.maxsize) - weights)

    def _open_wordpiece(self) -> None:
        # Only a model that needs the tokenizers package brings it into the server's process.
        from tokenrig.models.gguf_vocabulary import is_wordpiece
        from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary

        if is_wordpiece(self._file):
            self.vocabulary = HuggingFaceVocabulary.from_gguf(self._file)

    def _read_shape(self) -> _Shape:
        assert self.files.gguf is not None
        self._file = read_gguf(self.files.gguf)
        source, header = self.launch.settings.source, self._file.metadata
        tokenizer = header.get("tokenizer.ggml.model", "none")
        if tokenizer in ("none", "no_vocab"):
            cause = "has no vocabulary"
            if self.files.original is not None:
                cause = "has a tokenizer that conversion can't write into a GGUF file"
            raise CannotRun(
                f"{source} {cause}, and llama-server needs one there. Use a published GGUF "
                "version of the model, or run its safetensors on the native engine."
            )
        self.added_tokens = _added_tokens(header)
        self._prefixes_space = header.get("tokenizer.ggml.add_space_prefix", tokenizer == "llama")
        prefix = f"{header.get('general.architecture')}."
        try:
            return msgspec.convert({k.removeprefix(prefix): v for k, v in header.items()}, _Shape)
        except msgspec.ValidationError as error:
            raise CannotRun(
                f"{source} does not describe a language model ({error}). Name the model's own "
                "file, and not a projector's or an adapter's."
            ) from None


def _added_tokens(header: dict[str, Any]) -> AddedTokens:
    lists = (header.get(f"tokenizer.ggml.{name}", ()) for name in ("tokens", "token_type"))
    texts, kinds = (given.read() if isinstance(given, Array) else given for given in lists)
    typed = list(zip(texts, kinds, strict=False))
    special = {text for text, kind in typed if kind in _SPECIAL_TYPES}
    special |= set(filter(_LOOKS_SPECIAL.fullmatch, texts))
    return AddedTokens(special | {text for text, kind in typed if kind == _USER_DEFINED}, special)


def _sparing_prompt(body: Fields) -> Fields:
    """Makes the frequency penalty count the whole reply, and nothing of the prompt.

    llama-server counts a window of the latest tokens, wherever they are from. So the window is
    made to hold them all, and a bias gives back what the prompt's share takes. No bias can do
    that for the presence penalty, which is better off with the short window.
    """
    penalty, divisor = body.get("frequency_penalty"), body.get("repeat_penalty", 1)
    if not penalty or (body.get("presence_penalty") and divisor == 1):
        return body
    biases = dict(body.get("logit_bias", {}))
    for token, count in Counter(map(str, body["prompt"])).items():
        # The repetition penalty comes between the two, and divides the bias.
        biases[token] = biases.get(token, 0) + penalty * count * divisor
    return body | {"logit_bias": biases, "repeat_last_n": len(body["prompt"]) + body["max_tokens"]}
