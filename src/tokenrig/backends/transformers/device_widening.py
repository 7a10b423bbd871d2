"""16-bit weights on a CPU that has no 16-bit arithmetic.

PyTorch then converts values inside its innermost loop, at a third of float32's speed. Converting a
block of the weights once, for all the tokens of a batch, gives the same products and sums. The
weights stay in 16 bits.
"""

import platform
from typing import Any

import torch

# For fewer tokens, reading the weights takes longer than the arithmetic.
_FEWEST_TOKENS = {torch.bfloat16: 6, torch.float16: 3}
# Values for each thread. A block that stays in a core's cache suits decodes; prompts, a larger one.
_SMALL_BLOCK, _LARGE_BLOCK = 2**18, 2**21
_MANY_TOKENS = 64


def lacks_arithmetic(dtype: torch.dtype) -> bool:
    """False where it is not known."""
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
