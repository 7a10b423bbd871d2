"""All use of OpenVINO GenAI: its pipeline, given token ids and asked for token ids."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, TokenrigError
from tokenrig.core.requests import Sampling
from tokenrig.models.openvino.library import cause_of, imported, ov
from tokenrig.models.openvino.shape import read_shape
from tokenrig.process.affinity import CORES

genai = imported("openvino_genai")

# The tokens in a block of the cache, on a CPU. Prompts share whole blocks.
BLOCK = 32
# Colder than this is greedy, and dividing by it would overflow.
_COLDEST = 1e-5
# The pipeline's own greedy search hides NaN, or dies of it. So a greedy request samples among the
# likeliest few, at a temperature that leaves only the best.
_GREEDY_TOP_K, _GREEDY_TEMPERATURE = 16, 1e-8
# A sound model never gives this many tokens exactly the same odds.
_IMPLAUSIBLE_TIE = 8


class CacheType(NamedTuple):
    name: str
    # With its share of the scales.
    value_bytes: float


CACHE_TYPES = {
    "f32": CacheType("f32", 4),
    "f16": CacheType("f16", 2),
    "bf16": CacheType("bf16", 2),
    "q8_0": CacheType("u8", 1.25),
    "q4_0": CacheType("u4", 0.75),
}


def blocks(tokens: int) -> int:
    return math.ceil(tokens / BLOCK)


class NanSign(NamedTuple):
    """What the pipeline draws from NaN logits, since it gives out no logits to check.

    It takes one of the vocabulary's first tokens, and reports even odds as its logprob.
    """

    first_tokens: int
    even_among: int

    def matches(self, token: int, logprob: float) -> bool:
        even = token < self.first_tokens and abs(logprob + math.log(self.even_among)) < 5e-7
        return even or math.isnan(logprob)

    @property
    def conclusive(self) -> bool:
        return self.even_among >= _IMPLAUSIBLE_TIE


class PipelineHandle:
    """One sequence in the pipeline."""

    def __init__(self, handle: Any, nan_sign: NanSign) -> None:
        self._handle = handle
        self.nan_sign = nan_sign

    def read(self) -> list[tuple[int, float]]:
        """The new tokens, each with its logprob, which is the model's own if that was asked for."""
        drawn: list[tuple[int, float]] = []
        while self._handle.can_read():
            for output in self._handle.read().values():
                drawn += zip(output.generated_ids, output.generated_log_probs, strict=True)
        return drawn

    @property
    def dropped(self) -> bool:
        """Whether the pipeline has dropped it. It drops all sequences when none of them fits."""
        return bool(self._handle.get_status() != genai.GenerationStatus.RUNNING)

    def cancel(self) -> None:
        """Its blocks are freed in the next step."""
        self._handle.cancel()


class Pipeline:
    def __init__(
        self, folder: Path, settings: ModelSettings, threads: int, cache_tokens: int
    ) -> None:
        self.blocks = blocks(cache_tokens)
        self._ids = itertools.count()
        self._vocabulary = read_shape(folder).vocabulary
        schedule = genai.SchedulerConfig()
        schedule.num_kv_blocks = self.blocks
        schedule.max_num_batched_tokens = settings.batch_tokens
        schedule.dynamic_split_fuse = True
        schedule.enable_prefix_caching = settings.prefix_cache
        properties = {
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            # Every worker would pin itself to the same first cores.
            "ENABLE_CPU_PINNING": 1 < threads == len(CORES),
            "KV_CACHE_PRECISION": CACHE_TYPES[settings.cache_type].name,
            "sampler_num_threads": threads,
            # Activations that share a scale, where 8-bit weights make them 8-bit. Against the
            # default of 32, prompts are read a tenth faster.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64,
        }
        if settings.weights == "f32":
            properties["INFERENCE_PRECISION_HINT"] = "f32"
        try:
            self._native = genai.ContinuousBatchingPipeline(folder, schedule, "CPU", properties)
            # Kernels are chosen and the cache is allocated in the first step, so it can fail.
            trial = self.add([0], Sampling(temperature=0), limit=1)
            self._native.step()
            trial.read()
        except RuntimeError as error:
            raise CannotRun(
                f"OpenVINO can't run {settings.source}: {cause_of(error)}. "
                "Try another cache_type or other weights, or another engine."
            ) from None

    @property
    def busy(self) -> bool:
        return bool(self._native.has_non_finished_requests())

    @property
    def used_blocks(self) -> int:
        """Counts the blocks in use in the last step. Those kept only for later prompts are free."""
        return round(float(self._native.get_metrics().cache_usage) / 100 * self.blocks)

    def add(
        self,
        tokens: list[int],
        options: Sampling,
        *,
        limit: int,
        seed: int = 0,
        scored: bool = False,
    ) -> PipelineHandle:
        config = genai.GenerationConfig()
        # `OutputProcessor` decides when a reply is over, but the pipeline insists on an end token.
        config.max_new_tokens, config.ignore_eos = limit, True
        config.eos_token_id, config.stop_token_ids = 0, {0}
        config.frequency_penalty = options.frequency_penalty or 0
        config.presence_penalty = options.presence_penalty or 0
        temperature = 1 if options.temperature is None else options.temperature
        top_p, min_p = 1 if options.top_p is None else options.top_p, options.min_p or 0
        top_k = options.top_k if 0 < (options.top_k or 0) < self._vocabulary else None
        # At their limits these leave one token, and the pipeline refuses them.
        if top_k == 1 or min(temperature, top_p, 1 - min_p) < _COLDEST:
            temperature, top_k, top_p, min_p, seed = _GREEDY_TEMPERATURE, _GREEDY_TOP_K, 1, 0, 0
        config.do_sample, config.rng_seed = True, seed
        config.temperature, config.top_p, config.min_p = temperature, top_p, min_p
        if top_k:
            config.top_k = top_k
        among = top_k or self._vocabulary
        sign = NanSign(top_k or 1, 1) if min_p else NanSign(among, among)
        # The odds among a few tokens are often even. The model's own logprob seldom is.
        config.logprobs = int(scored or not sign.conclusive)
        ids = ov.Tensor(np.array([tokens], np.int64))
        try:
            return PipelineHandle(self._native.add_request(next(self._ids), ids, config), sign)
        except RuntimeError as error:
            raise TokenrigError(f"OpenVINO refused the request: {cause_of(error)}.") from None

    def step(self) -> None:
        """Holds the GIL throughout."""
        try:
            self._native.step()
        except RuntimeError as error:
            raise TokenrigError(f"OpenVINO failed: {cause_of(error)}.") from None
