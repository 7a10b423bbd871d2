"""How llama-server, Ollama and vLLM are started for a number of users, on loopback and offline."""

import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.servers import Server

# Ollama reads no Jinja. This is SmolLM2's template, for one message from a user.
_MODELFILE = '''FROM {gguf}
TEMPLATE """<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
<|im_start|>user
{{{{ .Prompt }}}}<|im_end|>
<|im_start|>assistant
"""
PARAMETER num_thread {threads}
PARAMETER repeat_penalty 1
'''
_NAME = "model"


def llama_server(
    program: str, gguf: str, *, users: int, context: int, threads: int, flags: Sequence[str] = ()
) -> Server:
    sizes = f"--threads {threads} --parallel {users} --ctx-size {users * context} --offline"
    return Server([program, "--model", gguf, *sizes.split(), *flags])


class Ollama(Server):
    """It can't be told to ignore the end token."""

    def __init__(self, program: str, gguf: str, *, users: int, context: int, threads: int) -> None:
        self._program = program
        self._modelfile: str | None = _MODELFILE.format(gguf=gguf, threads=threads)
        variables = {
            "HOME": "{folder}",
            "OLLAMA_MODELS": "{folder}/models",
            "OLLAMA_HOST": "127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(users),
            "OLLAMA_CONTEXT_LENGTH": str(context),
            # Its clock runs while it is frozen.
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        super().__init__([program, "serve"], endless=(), model=_NAME, variables=variables)

    def _address(self) -> list[str]:
        return []

    def _answers(self) -> bool:
        if self._modelfile is not None:
            try:
                socket.create_connection(("127.0.0.1", self._port)).close()
            except OSError:
                return False
            Path(self._folder.name, "Modelfile").write_text(self._modelfile)
            self._modelfile = None
            created = subprocess.run(
                [self._program, "create", _NAME],
                cwd=self._folder.name,
                env=self._variables,
                capture_output=True,
                text=True,
            )
            if created.returncode:
                raise SystemExit(f"Ollama did not take the model:\n{created.stderr[-2000:]}")
        return super()._answers()


def vllm(
    python: str, folder: str, *, users: int, context: int, threads: int, flags: Sequence[str] = ()
) -> Server:
    cores = sorted(os.sched_getaffinity(0))[:threads]
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        # This clock too runs while it is frozen.
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
        # Left to itself, it keeps one core from the model.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
    }
    options = (
        f"--served-model-name {_NAME} --enforce-eager --dtype bfloat16 --max-num-seqs {users} "
        f"--max-model-len {context} --generation-config vllm --disable-log-stats"
    )
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    return Server([*command, *options.split(), *flags], model=_NAME, variables=variables)
