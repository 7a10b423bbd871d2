"""The environment of a worker. It runs strangers' files, so it is given no secrets."""

import re
from collections.abc import Mapping

from tokenrig.process.spawn import inherited

_NEEDED = re.compile(
    r"(PATH|HOME|LANG|TMPDIR|TZ)$|PYTHON|(LC|LD|DYLD|XDG|MALLOC|GLIBC|OMP|GOMP|KMP|GGML|LLAMA|"
    r"CUDA|NVIDIA|HIP|ROCR|HSA|VK|ONEAPI|SYCL|ZES|PYTORCH|TORCH|MKL|ONEDNN|DNNL)_|"
    r"HF_(HOME|MODULES_CACHE)$"
)
# Whatever the user has set wins over these.
_DEFAULTS = {
    # Any other pool of threads would fight the model's for cores.
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Makes glibc ask for huge pages for large allocations.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # With Python's own allocator, one small object that outlives a burst keeps a whole megabyte.
    "PYTHONMALLOC": "malloc",
}
# A model's files are on disk before its worker loads them.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def worker_environment(parent: Mapping[str, str], *, every_core: bool) -> dict[str, str]:
    """A worker that has `every_core` binds a thread to each, its main thread to the first.

    Otherwise one busy neighbour makes the system put two of them on one core, where each spins
    waiting for the other, and decoding gets ten times slower or worse.
    """
    kept = inherited(parent, _NEEDED) | {name: parent[name] for name in _DEFAULTS if name in parent}
    return _DEFAULTS | ({"OMP_PROC_BIND": "true"} if every_core else {}) | kept | _OFFLINE
