"""Where a model runs, in which precision, and on how many threads."""

import contextlib
from typing import Any

import torch
import transformers

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def set_up(threads: int) -> None:
    """Before a load."""
    quieten()
    torch.set_grad_enabled(False)
    # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    use_threads(threads)
    # It can be set only once in a process.
    with contextlib.suppress(RuntimeError):
        torch.set_num_interop_threads(1)


def quieten() -> None:
    """The libraries' chatter would land in the server's log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def use_threads(count: int) -> None:
    """For the calling thread."""
    torch.set_num_threads(count)


def choose_device(settings: ModelSettings) -> torch.device:
    """Left open, it is a GPU if PyTorch can use one."""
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
