"""Which engine `auto` takes, and what it says when none will do."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.engines import registry
from tokenrig.engines.local import gpu

ALL = ("native", "llamacpp", "transformers")
GGUF, SAFETENSORS = "owner/model-GGUF:Q4_K_M", "owner/model"


@pytest.fixture
def choose(monkeypatch, caplog, tmp_path):
    """Gives the engines that were tried. Those in `refusing` can't run the model."""
    caplog.set_level(logging.INFO, "tokenrig")
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path))

    def choose(source=SAFETENSORS, *, installed=ALL, refusing=(), on_gpu=(), code=None, **more):
        tried, here = [], more.pop("here", True)

        async def attempt(settings):
            tried.append(engine := settings.engine)
            if engine in refusing:
                own = code if engine == "native" else None
                raise CannotRun(f"Too odd for {engine}. Use another.", code=own)

        async def ask(engine):
            choose.asked.append(engine)
            return True

        monkeypatch.setattr(registry, "has_extra", installed.__contains__)
        monkeypatch.setattr(gpu, "may_use_gpu", on_gpu.__contains__)
        monkeypatch.setattr(gpu, "_ask", ask)
        monkeypatch.setattr(gpu, "_answers", {})
        settings = ModelSettings(str(source), **more)
        asyncio.run(registry.first_to_succeed("m", settings, attempt, here=here))
        return tried

    choose.asked = []
    return choose


def test_on_a_cpu_native_is_taken_and_no_library_is_asked(choose, caplog):
    assert (choose(), choose.asked, caplog.messages) == (["native"], [], [])


def test_what_an_engine_cannot_run_goes_to_the_next_and_the_log_says_why(choose, caplog):
    assert choose(refusing=ALL[:2]) == list(ALL)
    assert caplog.messages == [f"m: not for {e} (Too odd for {e})" for e in ALL[:2]]


@pytest.mark.parametrize(
    ("settings", "engine", "named"),
    [
        ({"mmap": True}, "llamacpp", "mmap"),
        ({"cache_type": "q8_0"}, "llamacpp", "cache_type"),
        ({"task": "embed"}, "llamacpp", "task = embed"),
        ({"pooling": "mean"}, "llamacpp", "pooling"),
        ({"weights": "f32"}, "transformers", "weights = f32"),
        ({"device": "cpu"}, "transformers", "device"),
    ],
)
def test_a_setting_that_native_lacks_rules_it_out(choose, caplog, settings, engine, named):
    assert choose(**settings) == [engine]
    assert caplog.messages == [f"m: not for native (it doesn't take {named})"]


def test_settings_of_two_engines_are_refused(choose):
    with pytest.raises(InvalidInput, match="No engine takes both device and mmap"):
        choose(mmap=True, device="cpu")


def test_an_engine_with_a_gpu_comes_first_and_later_ones_are_not_asked(choose):
    assert (choose(on_gpu=ALL[1:]), choose.asked) == (["llamacpp"], ["llamacpp"])
    assert choose(on_gpu=ALL[1:], refusing=ALL[1:]) == ["llamacpp", "transformers", "native"]
    assert choose(on_gpu=["transformers"]) == ["transformers"]


def test_a_gpu_that_only_torch_sees_is_no_use_to_gguf(choose):
    assert (choose(GGUF, on_gpu=["transformers"]), choose.asked) == (["native"], [])


@pytest.mark.parametrize(("gpus", "engine"), [(0, "native"), (0.5, "llamacpp")])
def test_on_ray_the_replicas_gpus_decide_and_not_this_machine(choose, gpus, engine):
    tried = choose(here=False, installed=(), on_gpu=["transformers"], replicas=1, gpus=gpus)
    assert (tried, choose.asked) == ([engine], [])


@pytest.mark.parametrize(
    ("source", "installed", "extra"),
    [
        (GGUF, ["native"], "llamacpp"),
        (GGUF, ["native", "transformers"], "llamacpp"),
        (SAFETENSORS, ["native"], "transformers"),
        (SAFETENSORS, ["native", "llamacpp"], "transformers"),
    ],
)
def test_the_error_gives_natives_cause_and_the_extra_for_the_format(
    choose, source, installed, extra
):
    with pytest.raises(CannotRun, match=rf'^Too odd for native.*pip install ".\[{extra}\]"'):
        choose(source, installed=installed, refusing=ALL)


def test_a_local_file_is_judged_by_its_content(choose, tmp_path):
    (tmp_path / "weights").write_bytes(b"GGUF")
    with pytest.raises(CannotRun, match=r"\[llamacpp\]"):
        choose(tmp_path / "weights", installed=["native"], refusing=ALL)


@pytest.mark.parametrize(("source", "extra"), [(GGUF, "llamacpp"), (SAFETENSORS, "transformers")])
def test_a_setting_that_needs_an_extra_names_both(choose, source, extra):
    with pytest.raises(InvalidInput, match=rf"doesn't take task = embed.*\[{extra}\]"):
        choose(source, installed=["native"], task="embed")


@pytest.mark.parametrize(("source", "engine"), [(GGUF, "llamacpp"), (SAFETENSORS, "transformers")])
def test_with_everything_installed_the_error_is_of_the_engine_for_the_format(
    choose, source, engine
):
    with pytest.raises(CannotRun, match=rf"^Too odd for {engine}\. Use another\.$"):
        choose(source, refusing=ALL)


def test_no_extra_is_named_that_the_settings_rule_out(choose):
    with pytest.raises(CannotRun, match=r"^Too odd for native\. Use another\.$"):
        choose(installed=["native"], refusing=ALL, weights="q4_0")


def test_without_a_compiler_another_engine_serves_or_else_that_is_the_error(choose):
    assert choose(refusing=["native"], code="no_compiler") == ["native", "llamacpp"]
    with pytest.raises(CannotRun, match=r"Use another\.$") as raised:
        choose(installed=["native"], refusing=ALL, code="no_compiler")
    assert raised.value.code == "no_compiler"


@pytest.mark.parametrize(
    ("card", "library", "expected"),
    [(True, "libtorch_cuda.so", True), (True, "libtorch_cpu.so", False), (False, "x_cuda", False)],
)
def test_a_library_is_asked_only_with_a_card_and_a_build_for_one(
    monkeypatch, tmp_path, card, library, expected
):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / library).touch()
    spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(gpu, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(gpu, "has_gpu", lambda environment: card)
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda name: spec)
    assert gpu.may_use_gpu("transformers") == expected
    assert not gpu.may_use_gpu("native")


def test_the_child_gives_each_librarys_own_answer(capfd):
    import llama_cpp
    import torch

    assert asyncio.run(gpu._ask("llamacpp")) == llama_cpp.llama_supports_gpu_offload()
    expected = torch.cuda.is_available() or torch.backends.mps.is_available()
    assert asyncio.run(gpu._ask("transformers")) == expected
    assert "Traceback" not in capfd.readouterr().err
