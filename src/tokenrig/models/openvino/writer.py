"""Writes the folder that the pipeline loads, from safetensors or from an export."""

import math
import tempfile
from pathlib import Path
from typing import Any

from tokenrig.config.settings import Weights
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.models.convert.architecture import Architecture
from tokenrig.models.convert.layout import lay_out
from tokenrig.models.convert.safetensors import read_index
from tokenrig.models.locate import Located
from tokenrig.models.openvino.graph import Constants, Decoder
from tokenrig.models.openvino.library import cause_of, ops, ov
from tokenrig.models.openvino.shape import Shape
from tokenrig.models.progress import Progress, Report
from tokenrig.models.selection import EXPORTING, GRAPH


def convert(
    located: Located, architecture: Architecture, weights: Weights, target: Path, report: Report
) -> None:
    shards = (read_index(Path(located.folder, shard)) for shard in located.weights)
    stored = {name: tensor for shard in shards for name, tensor in shard.items()}
    total, done = sum(math.prod(p.shape) for p in lay_out(architecture, stored)), 0

    def advance(values: int) -> None:
        nonlocal done
        done += values
        if report is not None:
            report(Progress("converting", done, total))

    advance(0)
    with tempfile.TemporaryFile(dir=target) as spill:
        constants = Constants(stored, weights, spill, advance)
        _save(Decoder(architecture, constants).build(), architecture.context, target)


def adopt(folder: Path, context: int, target: Path) -> None:
    """Copies an exported model to `target`, with its weights unchanged."""
    try:
        model = ov.Core().read_model(folder / GRAPH)
    except RuntimeError as error:
        cause = cause_of(error)
        raise InvalidInput(f"Cannot read {folder / GRAPH}: {cause}. Export it again.") from None
    states = [variable.info.data_shape for variable in model.get_variables()]
    names = {name for port in (*model.inputs, model.outputs[0]) for name in port.names}
    attends = all(len(s) == 4 and s[1].is_static and s[3].is_static for s in states)
    if not (states and attends and names >= {"input_ids", "logits"}):
        raise CannotRun(
            f"{folder} is not a text model with a cache of keys and values. "
            f"{EXPORTING.format('MODEL')}"
        )
    _save(model, context, target)


def _save(model: Any, context: int, target: Path) -> None:
    """Saves the model, with each row of logits shifted so that none is negative.

    The pipeline's frequency and presence penalties change sign for a negative logit, and OpenAI's
    don't. The shift avoids that, and changes no probability.
    """
    result = model.get_results()[0]
    logits = result.input_value(0)
    raised = ops.add(logits, ops.negative(ops.reduce_min(logits, [-1], True))).output(0)
    result.input(0).replace_source_output(raised)
    logits.set_names(set())
    raised.set_names({"logits"})
    states = (variable.info.data_shape for variable in model.get_variables())
    values = sum(state[1].get_length() * state[3].get_length() for state in states)
    Shape(logits.get_partial_shape()[2].get_length(), context, values).write(target)
    try:
        ov.save_model(model, target / GRAPH, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(cause_of(error)) from None
