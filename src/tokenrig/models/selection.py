"""Which files of a repository or folder make up the model. Pure functions of a listing."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from tokenrig.core.errors import InvalidInput, ModelNotFound

WEIGHTS_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHTS = "model.safetensors"
# A model in OpenVINO's format.
GRAPH, GRAPH_WEIGHTS = "openvino_model.xml", "openvino_model.bin"
EXPORTING = (
    "Export it for the openvino engine, and serve that folder: optimum-cli export openvino "
    "--model {} --task text-generation-with-past --weight-format int8 FOLDER"
)
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    WEIGHTS_INDEX,
)

# sentence-transformers' list of the steps from a text to its vector.
MODULES = "modules.json"

_BESIDE_WEIGHTS = re.compile(
    r"[^/]*\.(json|jinja|model|tiktoken)|(vocab|merges)\.txt|\d+_\w+/[^/]*\.(json|safetensors)"
    r"|additional_chat_templates/tool_use\.jinja"
)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = r"(ud-)?([it]?q\d|b?fp?(16|32)|mxfp4)"
# llama.cpp's converter begins the name of a draft model's file with one of these.
_DRAFTS = ("mtp-", "eagle3-", "dflash-", "dspark-")
# These words suggest a companion file, but don't prove it. A full model that includes its MTP head,
# or has a LoRA merged into it, often has them in its name too.
_DOUBTFUL = re.compile(
    r"(?<![a-z0-9])(mtp|eagle3|dflash|dspark|draft|lora|adapter|vocab)(?![a-z])", re.IGNORECASE
)
_PREFERRED = ("Q4_K_M", "Q8_0")


def is_safetensors(listing: Collection[str]) -> bool:
    return "config.json" in listing and (SINGLE_WEIGHTS in listing or WEIGHTS_INDEX in listing)


def is_weights(name: str) -> bool:
    return name.lower().endswith((".gguf", ".safetensors", GRAPH_WEIGHTS))


def is_export(listing: Collection[str]) -> bool:
    return all(name in listing for name in ("config.json", GRAPH, GRAPH_WEIGHTS))


def companions(listing: Collection[str], *, with_code: bool) -> tuple[str, ...]:
    """All that transformers may read besides the weights."""
    code = (name for name in listing if with_code and name.endswith(".py") and "/" not in name)
    return tuple(sorted({*filter(_BESIDE_WEIGHTS.fullmatch, listing), *code}))


def gguf_parts(name: str) -> list[str]:
    """Every part of the split file that `name` belongs to, in order; else `name` alone."""
    part = _PART.fullmatch(name)
    if part is None or int(part[3]) == 0:
        return [name]
    return [f"{part[1]}-{i:05}-of-{part[3]}{part[4]}" for i in range(1, int(part[3]) + 1)]


def choose_gguf(source: str, listing: Collection[str], selector: str | None) -> list[str]:
    """The parts of the one GGUF model that `selector`, a file name or a quantization, means."""
    models = sorted({gguf_parts(name)[0] for name in listing if is_model(name)})
    if not models:
        raise InvalidInput(_nothing_to_load(source, listing, selector))
    if selector is None or not (selector.lower().endswith(".gguf") or _DOUBTFUL.search(selector)):
        fewest = min(map(_doubts, models))
        models = [name for name in models if _doubts(name) == fewest]
    if selector is not None:
        fitting = _matching(models, selector)
        if not fitting:
            raise ModelNotFound(f"{source} has no '{selector}'. It has: {', '.join(models)}.")
    else:
        preferred = (_matching(models, word) for word in _PREFERRED)
        fitting = next((found for found in preferred if found), models)
        # We choose automatically only among quantizations of the same model.
        if len({_without_quantization(name) for name in models}) > 1:
            fitting = models
    if len(fitting) > 1:
        raise InvalidInput(
            f"{source} has several GGUF files. Name one as {source}:FILE: {', '.join(fitting)}."
        )
    parts = gguf_parts(fitting[0])
    if missing := [part for part in parts if part not in listing]:
        raise InvalidInput(f"{source} lacks {missing[0]}. A split model needs all of its parts.")
    return parts


def is_model(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    # Beside a quantization, "imatrix" says how a model was made; alone, it is calibration data.
    calibration = "imatrix" in base and not re.search(rf"[-._]{_QUANTIZATION}", base)
    companion = calibration or "mmproj" in base or base.startswith((".", *_DRAFTS))
    return base.endswith(".gguf") and not companion


def _doubts(name: str) -> int:
    return len({word.lower() for word in _DOUBTFUL.findall(name)})


def _without_quantization(name: str) -> str:
    base = _PART.sub(r"\1\4", PurePosixPath(name).name).lower()
    return re.sub(rf"[-._]?{_QUANTIZATION}\w*(-imat(rix)?)?\.gguf$", "", base)


def _matching(models: list[str], selector: str) -> list[str]:
    if selector.lower().endswith(".gguf"):
        first = gguf_parts(selector)[0]
        named = [name for name in models if PurePosixPath(name).name == first]
        return [first] if first in models else named
    # F16 must not find BF16, nor Q6_K find Q6_K_L.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(selector)}(?![a-z0-9_])", re.IGNORECASE)
    return [name for name in models if word.search(name)]


def _nothing_to_load(source: str, listing: Collection[str], selector: str | None) -> str:
    if selector is not None and is_safetensors(listing):
        return (
            f"{source} has no GGUF files for ':{selector}' to choose from. "
            "Leave that out, and choose the precision with --weights."
        )
    if "adapter_config.json" in listing:
        return f"{source} holds an adapter. Merge it into its model, and serve that."
    if others := sorted(name for name in listing if name.lower().endswith(".gguf")):
        return (
            f"{source} has no model, but only what goes with one: {', '.join(others)}. "
            "Name the repository or folder of the model itself."
        )
    if is_export(listing):
        return f"{source} is in OpenVINO's format. Serve it as it is, with --engine openvino."
    if GRAPH in listing or GRAPH_WEIGHTS in listing:
        return f"{source} needs all of config.json, {GRAPH} and {GRAPH_WEIGHTS}. Export it again."
    if any(name.endswith((".bin", ".pt", ".pth")) for name in listing):
        return (
            f"{source} has only pickled weights, which can run code and are never loaded. "
            "Use a safetensors or GGUF version of the model."
        )
    return f"{source} holds no model: it needs a .gguf file, or config.json and {SINGLE_WEIGHTS}."
