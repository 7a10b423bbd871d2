"""Makes a model ready for the openvino engine."""

from pathlib import Path

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.models import cache
from tokenrig.models.conversions import ensure_conversion
from tokenrig.models.convert.architecture import OPENVINO_TYPES, Architecture, read_architecture
from tokenrig.models.files import ModelFiles
from tokenrig.models.locate import locate
from tokenrig.models.openvino.prepare_export import read_export
from tokenrig.models.progress import Report, on_standard_error
from tokenrig.models.selection import GRAPH, GRAPH_WEIGHTS

# Raise it when the writer's output changes, so that older folders are not reused.
_WRITER = 2


def prepare_graph(source: str, weights: Weights | None, report: Report = None) -> ModelFiles:
    located = locate(source, "openvino", report)
    folder, exported = Path(located.folder), GRAPH in located.weights
    if exported and weights is not None:
        raise InvalidInput(
            f"{source} is in OpenVINO's format already, so weights = {weights} can't apply. "
            "Leave it out."
        )
    model = read_export(folder) if exported else read_architecture(folder, OPENVINO_TYPES)
    weights = weights or "q8_0"
    kind = "exported" if exported else weights
    label = f"{Path(source).absolute().name}-{kind}"
    # A copy holds its context, so one that is limited is another copy.
    limit = (model.context,) if exported and model.notes else ()
    key = ("ir", _WRITER, kind, located.stamps, *limit)
    target = cache.entry("converted", label, key, ".openvino")

    def write(scratch: Path) -> None:
        from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
        from tokenrig.models.openvino import writer

        # Finds a broken tokenizer now, not after minutes of converting.
        HuggingFaceVocabulary(folder)
        scratch.mkdir()
        if isinstance(model, Architecture):
            writer.convert(located, model, weights, scratch, report or on_standard_error(source))
        else:
            writer.adopt(folder, model.context, scratch)

    ensure_conversion(target, source, write, report)
    how = "copied from the export" if exported else "converted from safetensors"
    notes = (f"using {kind} weights, {how} ({target})", *model.notes)
    size = (target / GRAPH_WEIGHTS).stat().st_size
    return ModelFiles(None, located.folder, notes, size, str(target))
