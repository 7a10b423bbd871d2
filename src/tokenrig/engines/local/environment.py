"""The environment of a worker. It runs strangers' files, so it is given no secrets."""

import re
from collections.abc import Mapping

_NEEDED = re.compile(
    r"(PATH|HOME|LANG|TMPDIR|TZ)$|PYTHON|(LC|LD|DYLD|XDG|MALLOC|GLIBC|OMP|GOMP|KMP|GGML|LLAMA|"
    r"CUDA|NVIDIA|HIP|ROCR|HSA|VK|ONEAPI|SYCL|ZES)_"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD")


def worker_environment(parent: Mapping[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in parent.items() if _NEEDED.match(k) and not _SECRET.search(k)}
    # Any other pool of threads would fight the model's for cores.
    pools = {
        "OPENBLAS_NUM_THREADS": "1",
        "RAYON_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    return pools | kept
