"""The table of engines agrees with the code that it names, and with the settings."""

import ast
import importlib.util
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from tokenrig.config.engine_specs import ENGINES, EngineName, HostedEngineName
from tokenrig.config.settings import ENGINE_SETTINGS, ModelSettings, TakenBy
from tokenrig.core.errors import InvalidInput


def test_the_names_are_those_of_the_table():
    assert get_args(EngineName) == ("auto", *ENGINES)
    hosted = [name for name, spec in ENGINES.items() if not spec.remote]
    assert get_args(HostedEngineName) == ("auto", *hosted)


@pytest.mark.parametrize("spec", ENGINES.values(), ids=ENGINES)
def test_every_function_that_a_spec_names_exists(spec):
    """The modules are parsed, since importing them would need every extra."""
    named = [f"{spec.module}:start", spec.prepare, spec.check_config, spec.check_weights]
    named += [spec.worker and spec.worker.entry, spec.gpu and spec.gpu.probe]
    for module, function in (name.split(":") for name in named if name):
        tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
        assert function in [getattr(node, "name", None) for node in tree.body], module
    assert (spec.worker is not None) == spec.local
    assert (spec.program is not None) == (spec.kind == "managed")


def test_every_setting_is_taken_by_some_engine():
    for key, hint in get_type_hints(ModelSettings, include_extras=True).items():
        assert isinstance(hint.__metadata__[-1], TakenBy), key
        assert hint.__metadata__[-1].engines, key


def test_a_setting_goes_to_engines_by_kind_or_by_name():
    assert TakenBy("remote", "native").engines == ["native", "openai", "azure"]
    assert {"mmap", "device"} <= ENGINE_SETTINGS["auto"] - ENGINE_SETTINGS["native"]
    with pytest.raises(InvalidInput, match="of llamacpp and openvino, and the engine is native"):
        ModelSettings("m", "native", cache_type="q8_0")


def test_settings_of_the_other_task_are_found():
    settings = ModelSettings("m", pooling="mean", prefix_cache=False, slots=2)
    assert settings.unused_for("generate") == ["pooling"]
    assert settings.unused_for("embed") == ["prefix_cache"]
