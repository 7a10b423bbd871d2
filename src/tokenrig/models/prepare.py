"""Gets a model as GGUF: downloaded, and converted if it is not GGUF."""

import contextlib
from pathlib import Path

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.models import cache
from tokenrig.models.conversions import ensure_conversion
from tokenrig.models.convert.architecture import read_architecture
from tokenrig.models.files import ModelFiles
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.locate import locate
from tokenrig.models.model_kind import check_gguf
from tokenrig.models.progress import Report

DEFAULT_WEIGHTS: Weights = "q8_0"
# Increase this when the converter's output changes, so that older files are not reused.
_CONVERTER = 1


def prepare(source: str, weights: Weights | None = None, report: Report = None) -> ModelFiles:
    if weights == "f32":
        raise InvalidInput("Conversion writes no f32. Use f16, or the transformers engine.")
    located = locate(source, "gguf", report)
    if located.is_gguf:
        if weights is not None:
            raise InvalidInput(
                f"{source} is GGUF already, so weights = {weights} can't apply. "
                "Leave it out; in a GGUF repository, choose a file as NAME:Q4_K_M.",
                code="already_gguf",
            )
        _refuse_companion(str(located.paths[0]))
        return ModelFiles(str(located.paths[0]), weight_bytes=located.weight_bytes)

    weights = weights or DEFAULT_WEIGHTS
    folder = Path(located.folder)
    architecture = read_architecture(folder)
    label = f"{Path(source).absolute().name}-{weights}"
    target = cache.entry("converted", label, (_CONVERTER, weights, located.stamps), ".gguf")

    def write(scratch: Path) -> None:
        from tokenrig.models.convert.writer import convert

        convert(
            folder, located.weights, architecture, weights, scratch, label=source, report=report
        )

    ensure_conversion(target, source, write, report)
    note = f"using {weights} weights, converted from safetensors ({target})"
    return ModelFiles(
        str(target), located.folder, (note, *architecture.notes), target.stat().st_size
    )


def _refuse_companion(path: str) -> None:
    file = None
    # If we can't read the file, the engine decides whether it is valid.
    with contextlib.suppress(InvalidInput):
        file = read_gguf(path)
    if file is not None:
        check_gguf(file)
