"""Reads a causal model's folder with transformers, and turns its failures into advice."""

import contextlib
import copy
import inspect
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.quantizers import AutoHfQuantizer

from tokenrig.core.errors import CannotRun, InvalidInput, TokenrigError
from tokenrig.core.textfile import read_json_object
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.locate import locate

# The bytes that a value takes in a file. A model's other tensors are loaded as they are stored.
_STORED = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "MXFP4": 0.5}
# To compute in these, transformers needs kernels from the hub, which a worker never fetches.
_UNPACKED = ("fp8", "mxfp4")
# With these a load only matches names and shapes. By default it would fetch kernels from the hub.
WITHOUT_VALUES = {"device_map": "meta", "use_kernels": False}
_USE_CAUSAL = "Use a causal language model"

# For a model that has no limit, such as a recurrent one.
_ENDLESS = 2**24


@contextlib.contextmanager
def blamed(doing: str, remedy: str, kind: type[InvalidInput] = CannotRun) -> Iterator[None]:
    """Turns any exception into a short error with a remedy.

    transformers and models' own code raise every kind of exception, some of them pages long.
    """
    try:
        yield
    except TokenrigError:
        raise
    except Exception as error:
        said = f"it doesn't know {error}" if isinstance(error, KeyError) else str(error)
        cause = " ".join("".join(c if c.isprintable() else " " for c in said).split())
        cause = cause[:300].rstrip(".") or type(error).__name__
        raise kind(f"transformers cannot {doing}: {cause}. {remedy}") from None


class Checkpoint:
    def __init__(self, folder: Path, *, trust_code: bool) -> None:
        """Refuses what is no causal language model."""
        self._folder = folder
        self._options = {"trust_remote_code": trust_code, "local_files_only": True}
        runs_own_code = check_known(folder, trust_code=trust_code)
        with blamed(f"read {folder / 'config.json'}", "Fetch the model again."):
            self._config = transformers.AutoConfig.from_pretrained(folder, **self._options)
            _check_causal(self._config)
            self._loader = _loader_for(self._config, runs_own_code=runs_own_code)
        self._quantization = _quantization_of(self._config)

    def weight_bytes(self, dtype: Any) -> int:
        """Returns the size of the weights once they are loaded as `dtype`, which may be "auto"."""
        located = locate(str(self._folder), "safetensors")
        values = Counter[str]()
        for path in (self._folder / name for name in located.weights):
            with (
                blamed(f"read {path}", "Fetch it again.", InvalidInput),
                safetensors.safe_open(path, "pt") as file,
            ):
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    kind, count = tensor.get_dtype(), math.prod(tensor.get_shape())
                    if self._quantization == "mxfp4" and name.endswith("_blocks"):
                        kind, count = "MXFP4", 2 * count
                    values[kind] += count
        dtype = self._precision(dtype)
        dtype = self._config.dtype if dtype == "auto" else dtype
        if not isinstance(dtype, torch.dtype):
            return located.weight_bytes
        growth = (values[kind] * (dtype.itemsize - size) for kind, size in _STORED.items())
        return int(located.weight_bytes + sum(growth))

    @property
    def notes(self) -> tuple[str, ...]:
        if self._quantization not in _UNPACKED:
            return ()
        return (f"its {self._quantization} weights are unpacked, and take more memory than disk",)

    def model(self, dtype: Any) -> Any:
        """Loads the model onto the CPU."""
        model = self._load(self._precision(dtype))
        if self._quantization in _UNPACKED:
            # transformers unpacks them to bfloat16, whatever the other weights are.
            for weight in model.parameters():
                if weight.dtype == torch.bfloat16:
                    weight.data = weight.data.to(model.dtype)
        return model

    def check_weights(self) -> None:
        """Checks that no weight is missing. A quantized model shows that only as it is read."""
        if self._quantization is None:
            self._load("auto", **WITHOUT_VALUES)

    def _precision(self, dtype: Any) -> Any:
        """A quantized checkpoint need not say in which precision it computes."""
        if dtype == "auto" and self._quantization in _UNPACKED:
            own = self._config.dtype
            return own if own in (torch.float16, torch.float32) else torch.bfloat16
        return dtype

    def _load(self, dtype: Any, **options: Any) -> Any:
        if self._quantization in _UNPACKED:
            unpacking = {
                "fp8": transformers.FineGrainedFP8Config,
                "mxfp4": transformers.Mxfp4Config,
            }
            options["quantization_config"] = unpacking[self._quantization](dequantize=True)
        with blamed(f"load {self._folder}", "Check its files, or use a GGUF version of it."):
            model, report = self._loader.from_pretrained(
                self._folder,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                # Overrides config.json, where these can name code to fetch.
                attn_implementation=None,
                experts_implementation=None,
                # They are then reported, and refused below by name.
                ignore_mismatched_sizes=True,
                **self._options | options,
            )
        # transformers would fill the gaps with random numbers.
        if gaps := sorted({*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])}):
            raise CannotRun(
                f"{self._folder} has no weights of the right shape for {gaps[0]}, so it is damaged "
                f"or made for another task. {_USE_CAUSAL}, or fetch it again."
            )
        return model.eval()

    def vocabulary(self) -> HuggingFaceVocabulary:
        if (self._folder / "tokenizer.json").exists():
            return HuggingFaceVocabulary(self._folder)
        remedy = "Add a tokenizer.json to the model's folder."
        with tempfile.TemporaryDirectory() as made, blamed("build this model's tokenizer", remedy):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, **self._options)
            # With no files to read, transformers makes one that holds only special tokens.
            if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                raise CannotRun(f"{self._folder} has no tokenizer that can be used. {remedy}")
            tokenizer.save_pretrained(made)
            return HuggingFaceVocabulary(Path(made))


def check_known(folder: Path, *, trust_code: bool) -> bool:
    """Refuses a model that there is no code for. Says whether the model's own code will run."""
    raw = read_json_object(folder / "config.json")
    kind, own = raw.get("model_type"), raw.get("auto_map")
    has_code = isinstance(own, dict) and "AutoModelForCausalLM" in own
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if has_code and not known and not trust_code:
        raise CannotRun(
            "This model can run only with code of its own. If you trust its authors, set "
            "trust_remote_code = true for it in tokenrig.toml."
        )
    if not known and not has_code:
        raise CannotRun(
            f"transformers {transformers.__version__} doesn't know the model type {kind!r}. "
            "Upgrade it, or use a GGUF version of the model."
        )
    return has_code and trust_code


def _check_causal(config: Any) -> None:
    kind, text = config.model_type, config.get_text_config(decoder=True)
    if getattr(config, "is_encoder_decoder", False):
        raise CannotRun(f"This {kind} model is an encoder and a decoder. {_USE_CAUSAL}.")
    # transformers would put a causal head on BERT and its kin.
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if (
        (masked and not (getattr(text, "is_decoder", False) or getattr(text, "causal", False)))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or not getattr(text, "is_causal", True)
    ):
        raise CannotRun(
            f"This {kind} model doesn't generate left to right. {_USE_CAUSAL}; "
            'or, for its embeddings, set task = "embed".'
        )


def _loader_for(config: Any, *, runs_own_code: bool) -> Any:
    """A model that also sees or hears is loaded whole, and is then only ever given tokens."""
    kind = config.model_type
    if runs_own_code or kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    if kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        network = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
        takes = list(inspect.signature(network.forward).parameters.values())[1:]
        named = (p for p in takes if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        needs = {p.name for p in named if p.default is p.empty}
        # A captioner such as BLIP can't do without its picture, and says so in one of these ways.
        if (
            needs <= {"input_ids"}
            and network.main_input_name == "input_ids"
            and network.can_generate()
        ):
            return transformers.AutoModelForMultimodalLM
    raise CannotRun(f"transformers can't run a {kind} model on text alone. {_USE_CAUSAL}.")


def _quantization_of(config: Any) -> str | None:
    """Refuses a method that can't be loaded here. transformers would ignore one it doesn't know."""
    parts = (config, config.get_text_config(decoder=True))
    given = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    if given is None:
        return None
    remedy = "Use the unquantized model, or a GGUF version of it."
    with blamed("load this quantized model", remedy):
        method = str(given.get("quant_method"))
        if not AutoHfQuantizer.supports_quant_method(given):
            raise CannotRun(f"transformers doesn't know the quantization {method!r:.60}. {remedy}")
        given = copy.deepcopy(given) | ({"dequantize": True} if method in _UNPACKED else {})
        quantizer = AutoHfQuantizer.from_config(given, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    return method


def model_context(config: Any) -> int:
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        length = getattr(config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return _ENDLESS


def steady_context(config: Any, row_tokens: int) -> int:
    """The longest context in which a token's encoding depends on its own position alone.

    Beyond it, one long request would change the others in its batch. Dynamic rope does so only
    past the model's context.
    """
    limits = [model_context(config)]
    rope = getattr(config, "rope_parameters", None) or {}
    for given in (rope, *rope.values()):
        # It switches frequencies by the batch's highest position.
        if isinstance(given, dict) and given.get("rope_type") == "longrope":
            limits.append(given["original_max_position_embeddings"])
    # Llama 4 scales queries by their index in the row, from this one on.
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1 if row_tokens < config.floor_scale else 0)
    return min(limits)
