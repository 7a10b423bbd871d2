"""Where a model runs, in which precision, and on how many threads.

On a CPU without 16-bit arithmetic, PyTorch converts values inside its innermost loop, at a third of
float32's speed. Converting a block of the weights once, for all the tokens of a batch, gives the
same products and sums. The weights stay in 16 bits.
"""

import contextlib
import platform
from typing import Any

import torch
import transformers

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# For fewer tokens, reading the weights takes longer than the arithmetic.
_FEWEST_TOKENS = {torch.bfloat16: 6, torch.float16: 3}
# Values for each thread. A block that stays in a core's cache suits decodes; prompts, a larger one.
_SMALL_BLOCK, _LARGE_BLOCK = 2**18, 2**21
_MANY_TOKENS = 64


def set_up(threads: int) -> None:
    """Configures PyTorch for a worker. It must be called before a model is loaded."""
    quieten()
    torch.set_grad_enabled(False)
    # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    use_threads(threads)
    # It can be set only once in a process.
    with contextlib.suppress(RuntimeError):
        torch.set_num_interop_threads(1)


def has_gpu() -> bool:
    return bool(choose_device(ModelSettings("any")).type != "cpu")


def quieten() -> None:
    """The libraries' chatter would land in the server's log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def use_threads(count: int) -> None:
    """Sets PyTorch's number of threads, which applies only to the calling thread."""
    torch.set_num_threads(count)


def choose_device(settings: ModelSettings) -> torch.device:
    """If the settings name no device, it is a GPU if PyTorch can use one."""
    wanted = settings.device
    # The count includes cards whose driver is too old for this PyTorch.
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": cards, "mps": int(torch.backends.mps.is_available())}
    if wanted is None or wanted == "auto":
        wanted = next((kind for kind, count in counts.items() if count), "cpu")
    if wanted == "cpu":
        return torch.device("cpu")
    kind, numbered, number = wanted.partition(":")
    if kind not in counts or (numbered and not (number.isascii() and number.isdigit())):
        raise InvalidInput(
            f"device is {wanted!r}. Use auto, cpu, cuda, cuda:N or mps.", param="device"
        )
    if not counts[kind]:
        raise InvalidInput(
            f"device is {wanted}, but PyTorch {torch.__version__} sees no such GPU. "
            'Install a build of PyTorch for your GPU, or set device = "cpu".',
            param="device",
        )
    if int(number or 0) >= counts[kind]:
        raise InvalidInput(
            f"device is {wanted}, but PyTorch sees {counts[kind]} such GPU(s), numbered from 0. "
            "Name one of those.",
            param="device",
        )
    return torch.device(kind, int(number or 0))


def choose_dtype(settings: ModelSettings) -> Any:
    """`from_pretrained`'s `dtype`. Its "auto" is the checkpoint's own precision."""
    if settings.weights is None:
        return "auto"
    if settings.weights not in _DTYPES:
        raise InvalidInput(
            f"The transformers engine doesn't quantize, so weights = {settings.weights} can't "
            "apply. Use f32, f16 or bf16, or the native engine.",
            param="weights",
        )
    return _DTYPES[settings.weights]


def lacks_arithmetic(dtype: torch.dtype) -> bool:
    """Whether the CPU is known to have no instructions for arithmetic in `dtype`."""
    if dtype not in _FEWEST_TOKENS or platform.machine() != "x86_64":
        return False
    flag = "avx512_bf16" if dtype == torch.bfloat16 else "avx512_fp16"
    if hasattr(torch.cpu, "get_capabilities"):
        return not torch.cpu.get_capabilities().get(flag, True)
    # Every CPU with float16 arithmetic has the other kind too.
    return not torch.cpu._is_avx512_bf16_supported()


def widen(model: Any) -> None:
    scratch = torch.empty(0)
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype in _FEWEST_TOKENS:
            module.forward = _Widened(module, scratch)


class _Widened:
    def __init__(self, linear: torch.nn.Linear, scratch: torch.Tensor) -> None:
        self._weight, self._bias, self._scratch = linear.weight, linear.bias, scratch
        self._fewest = _FEWEST_TOKENS[linear.weight.dtype]

    def __call__(self, given: torch.Tensor) -> torch.Tensor:
        outputs, inputs = self._weight.shape
        tokens = given.numel() // inputs
        if tokens < self._fewest:
            return torch.nn.functional.linear(given, self._weight, self._bias)
        block = (_SMALL_BLOCK if tokens <= _MANY_TOKENS else _LARGE_BLOCK) * torch.get_num_threads()
        rows = max(64, block // inputs // 64 * 64)
        wide = given.reshape(tokens, inputs).float()
        result = wide.new_empty((tokens, outputs))
        for first in range(0, outputs, rows):
            part = self._weight[first : first + rows]
            weights = self._scratch.resize_(part.shape).copy_(part)
            torch.mm(wide, weights.T, out=result[:, first : first + rows])
        if self._bias is not None:
            result += self._bias
        return result.to(given.dtype).view(*given.shape[:-1], outputs)
