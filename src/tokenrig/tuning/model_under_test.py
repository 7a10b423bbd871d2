"""The model that is being tuned: its present settings, and each candidate's configuration."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.config.settings import ENGINE_SETTINGS, ModelSettings, Settings
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.engines import registry
from tokenrig.engines.prepare import prepare_in_child
from tokenrig.models import selection
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.locate import Located, anchored, locate
from tokenrig.tuning.document import TUNED_SETTINGS, Candidate

# These affect how one engine works but not what clients get, so another engine may lack them.
_ENGINE_ONLY_SETTINGS = {
    *("mmap", "mlock", "flash_attention", "gpu_layers", "device", "trust_remote_code"),
    *("cache_tokens", "step_timeout", "start_timeout", "timeout", "idle_timeout"),
}
PROGRAM_SETTINGS = ("command", "args", "env")
# F32, F16 and BF16, as general.file_type.
_UNQUANTIZED_GGUF = (0, 1, 32)


def refuse_embedding(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} is an embedding model, and tune compares ways to generate text. Serve it with "
        "each setting that you have in mind, and measure: tokenrig bench URL --endpoint embeddings"
    )


@dataclass(frozen=True)
class ModelUnderTest:
    name: str
    # With `auto` resolved.
    settings: ModelSettings
    # The whole configuration.
    context: Settings
    # None if only the present engine can read the model.
    files: Located | None
    unquantized: bool
    cores: int

    @property
    def converts(self) -> bool:
        return self.files is not None and not self.files.is_gguf

    def candidate(self, engine: str, **changes: Any) -> Candidate:
        """The present settings on `engine`, with every default spelt out."""
        values = {setting: getattr(self.settings, setting) for setting in TUNED_SETTINGS}
        if engine != self.settings.engine:
            values |= {"weights": None, "cache_type": "f16"}
        values["threads"] = values["threads"] or self.cores
        if self.converts and engine != "transformers":
            values["weights"] = values["weights"] or "q8_0"
        return Candidate(
            engine, **{k: v for k, v in (values | changes).items() if k in ENGINE_SETTINGS[engine]}
        )

    def incompatibility(self, engine: str) -> str | None:
        """Returns why `engine` can't serve the model as it is configured, or None if it can."""
        fixed = msgspec.to_builtins(self.settings).keys() - {
            *TUNED_SETTINGS,
            *_ENGINE_ONLY_SETTINGS,
            *PROGRAM_SETTINGS,
        }
        if lacking := sorted(fixed - ENGINE_SETTINGS[engine]):
            return f"{engine} can't take {' or '.join(lacking)}, which the configuration sets."
        return None

    def program(self, engine: str) -> dict[str, Any]:
        """Returns the settings that start the engine's external program.

        They may be borrowed from another model that uses it, but without that model's `args`.
        """
        if engine == self.settings.engine:
            table = msgspec.to_builtins(self.settings)
            return {key: table[key] for key in PROGRAM_SETTINGS if key in table}
        for other in self.context.models.values():
            if other.engine == engine and other.command:
                return {"command": other.command} | ({"env": other.env} if other.env else {})
        return {}

    def table(self, candidate: Candidate) -> dict[str, Any]:
        """Returns the model's TOML table. Defaults are left out, so that they adapt to
        the machine.
        """
        engine, usual = candidate.engine, ModelSettings(self.settings.source)
        table = {
            key: value
            for key, value in msgspec.to_builtins(self.settings).items()
            if key in ENGINE_SETTINGS[engine] and key not in (*TUNED_SETTINGS, *PROGRAM_SETTINGS)
        }
        table["engine"] = engine
        for setting in TUNED_SETTINGS:
            value = getattr(candidate, setting)
            default = getattr(usual, setting)
            if setting == "threads" and self.settings.threads is None:
                default = self.cores
            if value not in (None, default):
                table[setting] = value
        return table | self.program(engine)


def inspect_model(name: str, context: Settings, cores: int) -> ModelUnderTest:
    """Refuses a model that can't be tuned, downloads it if needed, and resolves its engine."""
    settings = context.models[name]
    if registry.spec_of(settings).remote:
        raise InvalidInput(
            f"{name} is a remote model, whose engine and settings are not ours to change. To find "
            "how much load it holds, run: tokenrig capacity URL --slo ..."
        )
    if settings.replicas:
        raise InvalidInput(
            f"{name} has replicas, and tune compares the settings of one worker on this machine. "
            "Take replicas out, set threads to what one replica gets, tune, and put it back."
        )
    if settings.task == "embed" or settings.pooling or settings.truncate:
        raise refuse_embedding(name)
    is_export = registry.candidates(name, settings)[0].engine == "openvino"
    files: Located | None = None
    try:
        files = locate(settings.source, "openvino" if is_export else "gguf")
    except CannotRun:
        with contextlib.suppress(CannotRun):
            files = locate(settings.source, "safetensors")
    if files is not None and selection.GRAPH in files.weights:
        files = None
    if files is not None and selection.MODULES in files.descriptions:
        raise refuse_embedding(name)
    if settings.engine == "auto":
        settings = asyncio.run(registry.first_to_succeed(name, settings, _prepared))
    settings = msgspec.structs.replace(settings, source=anchored(settings.source))
    return ModelUnderTest(name, settings, context, files, _is_unquantized(files), cores)


async def _prepared(settings: ModelSettings) -> ModelSettings:
    """Only preparing its files shows whether an engine can run the model."""
    await prepare_in_child(settings)
    return settings


def _is_unquantized(files: Located | None) -> bool:
    if files is None:
        return False
    if files.is_gguf:
        return read_gguf(str(files.paths[0])).metadata.get("general.file_type") in _UNQUANTIZED_GGUF
    return "quantization_config" not in read_json_object(Path(files.folder, "config.json"))
