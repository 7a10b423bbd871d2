"""Decides which settings, and which of our environment variables, reach a program."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.process.spawn import inherited

# What locates libraries, compilers, caches and devices. The programs' own variables are settings,
# and come from the configuration alone.
_INHERITED = re.compile(
    r"(PATH|HOME|USER|LOGNAME|LANG|TMPDIR|TZ|CC|CXX|CPATH|LIBRARY_PATH|VIRTUAL_ENV)$|"
    r"(LC|LD|DYLD|XDG|CONDA|MAMBA|MALLOC|GLIBC|OMP|GOMP|KMP|MKL|GGML|CUDA|NVIDIA|NCCL|HIP|ROCM|"
    r"ROCR|HSA|VK|ONEAPI|SYCL|ZES|TORCH|TORCHINDUCTOR|PYTORCH|TRITON)_"
)
_PRIVATE = "tokenrig chooses the program's address and key, and is its only client. Take it out"


@dataclass(frozen=True)
class Reserved:
    """Flags that the configuration may not give. Each text is a list of words."""

    # Those that would move the program, open it to others or change its key.
    private: str
    # Those that a setting gives, by setting.
    settings: Mapping[str, str]
    # Whether the program takes the start of a flag for the whole.
    abbreviates: bool = False
    # If `--some-flag` can also be given as the variable PREFIX_SOME_FLAG.
    variable_prefix: str | None = None

    def remedy(self, word: str) -> str | None:
        given = word.partition("=")[0].replace("_", "-")
        shortened = self.abbreviates and given.startswith("--") and given != "--"
        remedies = {f"Use the {name} setting": flags for name, flags in self.settings.items()}
        for remedy, flags in {_PRIVATE: self.private, **remedies}.items():
            if any(f == given or (shortened and f.startswith(given)) for f in flags.split()):
                return remedy
        return None


def check_passed(settings: ModelSettings, reserved: Reserved, key_variable: str) -> None:
    """No message repeats a value, which may be a key."""
    words = [("args", word) for word in settings.args]
    # A short flag in `command` may belong to a wrapper, such as `taskset -c`.
    words += [("command", word) for word in settings.command if word.startswith("--")]
    for param, word in words:
        if remedy := reserved.remedy(word):
            flag = word.partition("=")[0]
            raise InvalidInput(f"{param} may not hold {flag}. {remedy}.", param=param)
    prefix = reserved.variable_prefix
    for name in settings.env:
        remedy = _PRIVATE if name == key_variable else None
        if prefix and name.startswith(prefix):
            remedy = reserved.remedy("--" + name.removeprefix(prefix).lower())
        if remedy:
            raise InvalidInput(f"env may not hold {name}. {remedy}.", param="env")
        if not name or "=" in name:
            raise InvalidInput(f"env holds {name!a}, which can't name a variable.", param="env")
    if "\0" in "".join([*settings.command, *settings.args, *settings.env, *settings.env.values()]):
        raise InvalidInput("command, args and env can't hold a NUL character. Take it out.")


def find_program(settings: ModelSettings, usual: str, install: str) -> list[str]:
    """The command, with its first word made a path."""
    first, *rest = settings.command or (usual,)
    found = shutil.which(first, path=settings.env.get("PATH"))
    if found is None:
        fault = "is not an executable file" if "/" in first else "is not on PATH"
        raise InvalidInput(
            f"The {usual} engine runs your own {usual}, and {first} {fault}. {install}, or give "
            f'its path in the model\'s settings: command = ["/path/to/{usual}"].',
            param="command",
            code="program_not_found",
        )
    return [str(Path(found).absolute()), *rest]


def inherited_environment(parent: Mapping[str, str], program: str) -> dict[str, str]:
    """No key and no proxy. A virtual environment's tools are found beside the program."""
    kept = inherited(parent, _INHERITED)
    folder, path = str(Path(program).parent), kept.get("PATH", os.defpath).split(os.pathsep)
    return kept | {"PATH": os.pathsep.join(path if folder in path else [folder, *path])}
