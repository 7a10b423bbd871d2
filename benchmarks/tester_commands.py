"""How each load tester is asked for the same load, and where it reports its first-token times.

The peers are spared what they can be: no console, no per-request files, no counting of tokens that
the server has counted, and a tokenizer that is already on disk.
"""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple, Protocol

from benchmarks.turns import TOKENRIG

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# tokenrig's default.
INPUT_TOKENS = 128
OUTPUT_TOKENS = 200
# Settings of whoever runs this would change the load, or send the results somewhere.
_IGNORED = ("TOKENRIG_", "GUIDELLM", "AIPERF_", "OTEL_", "MLFLOW_", "WANDB_", "OPENAI_")


class Load(NamedTuple):
    streams: int
    requests_each: int

    @property
    def requests(self) -> int:
        return self.streams * self.requests_each


class Claim(NamedTuple):
    """What a tester says that it measured."""

    ttft_p50: float
    ttft_p99: float
    limited: bool | None = None
    recording_lag_s: float | None = None


class Tester(Protocol):
    name: str

    def command(self, url: str, model: str, load: Load) -> list[str]: ...

    def variables(self, folder: Path) -> dict[str, str]: ...

    def claim(self, folder: Path) -> Claim: ...


def environment(tester: Tester, folder: Path) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_IGNORED) and not name.lower().endswith("_proxy")
    }
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    return kept | quiet | tester.variables(folder)


@functools.cache
def tokenizer_folder() -> str:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    return snapshot_download(TOKENIZER, allow_patterns=files)


class Tokenrig:
    name = "tokenrig"

    def command(self, url: str, model: str, load: Load) -> list[str]:
        size = f"--concurrency {load.streams} --requests-per-user {load.requests_each}"
        return [*TOKENRIG, "bench", url, *f"{size} --max-tokens {OUTPUT_TOKENS} --json -".split()]

    def variables(self, folder: Path) -> dict[str, str]:
        return {"TOKENRIG_HOME": str(folder / "home")}

    def claim(self, folder: Path) -> Claim:
        level = json.loads((folder / "stdout").read_bytes())["levels"][0]
        ttft, client = level["ttft_ms"], level["client"]
        return Claim(ttft["p50"], ttft["p99"], client["limited"], client.get("recording_lag_s"))


class Guidellm:
    """For guidellm 0.8.1, with its `perf` extra."""

    name = "guidellm"

    def __init__(self, program: str, workers: int) -> None:
        self._program, self._workers = program, workers

    def command(self, url: str, model: str, load: Load) -> list[str]:
        lengths = {"prompt_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        options = {
            # By default it gives up on a connection after 5 s, which a busy core can take.
            "backend": {"kind": "openai_http", "target": url, "model": model}
            | {"timeout_connect": 120},
            "profile": {"kind": "concurrent", "streams": [load.streams]},
            "constraint": {"kind": "max_requests", "count": load.requests},
            "data": {"kind": "synthetic_text"} | lengths,
            # Made beforehand. Otherwise it writes prompts while it measures.
            "data-loader": {"kind": "pytorch", "samples": load.requests},
            "tokenizer": {"kind": "huggingface_auto", "model": tokenizer_folder()},
            "metrics": {"kind": "generative", "sample_size": 0},
            "output": {"kind": "json", "path": "result.json"},
        }
        words = [
            word for name, value in options.items() for word in (f"--{name}", json.dumps(value))
        ]
        return [self._program, "run", "--disable-console", *words]

    def variables(self, folder: Path) -> dict[str, str]:
        return {"GUIDELLM__MAX_WORKER_PROCESSES": str(self._workers), "HF_HUB_OFFLINE": "1"}

    def claim(self, folder: Path) -> Claim:
        metrics = json.loads((folder / "result.json").read_bytes())["benchmarks"][0]["metrics"]
        ttft = metrics["time_to_first_token_ms"]["successful"]["percentiles"]
        return Claim(ttft["p50"], ttft["p99"])


class Aiperf:
    """For aiperf 0.13.0."""

    name = "aiperf"

    def __init__(self, program: str, workers: int) -> None:
        self._program, self._workers = program, workers

    def command(self, url: str, model: str, load: Load) -> list[str]:
        options = (
            # Without these two it probes ports of this machine that it was not given.
            "--no-gpu-telemetry --no-server-metrics "
            f"--url {url} --endpoint-type chat --streaming --isl {INPUT_TOKENS} "
            f"--osl {OUTPUT_TOKENS} --concurrency {load.streams} --request-count {load.requests} "
            f"--workers-max {self._workers} --record-processors 1 --use-server-token-count "
            "--ui none --export-level summary --no-auto-plot --artifact-dir result"
        )
        names = ["--model", model, "--tokenizer", tokenizer_folder()]
        return [self._program, "profile", *names, *options.split()]

    def variables(self, folder: Path) -> dict[str, str]:
        # Told that it is offline, it takes no folder as a tokenizer. A folder needs no hub anyway.
        online = {"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": ""}
        return online | {"AIPERF_DATASET_MMAP_CACHE_DIR": str(folder / "cache")}

    def claim(self, folder: Path) -> Claim:
        result = json.loads((folder / "result/profile_export_aiperf.json").read_bytes())
        return Claim(result["time_to_first_token"]["p50"], result["time_to_first_token"]["p99"])
