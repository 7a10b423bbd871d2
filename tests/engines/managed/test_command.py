import json
import re

import pytest

from tests.support.managed import CONFIG
from tests.support.tiny_gguf import write_tiny_encoder, write_tiny_gguf
from tokenrig.core.errors import CannotRun, InvalidInput, Unavailable


async def started(stand_in, *engine, **settings):
    async with stand_in.running(*engine, **settings) as running:
        return " ".join(stand_in.last["arguments"]), running.info


async def test_settings_become_llama_servers_flags(stand_in, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages }}")
    flags, info = await started(
        stand_in,
        "llama-server",
        slots=2,
        context=100,
        cache_tokens=512,
        gpu_layers=7,
        chat_template=str(template),
        args=("--top-k", "5"),
    )
    for expected in (
        f"--model {stand_in.gguf} --offline --no-webui",
        "--parallel 2 --ctx-size 512 --cache-ram 1 --threads 3",
        "--temp 1 --top-k 0 --top-p 1 --min-p 0",
        f"--gpu-layers 7 --chat-template-file {template} --top-k 5 --host /",
    ):
        assert expected in flags
    assert (info.task, info.context, info.slots, info.cache_tokens) == ("generate", 100, 2, 512)


async def test_llama_server_takes_no_sampling_default_from_a_file(stand_in, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/the/users/own")
    flags, _ = await started(stand_in, "llama-server")
    # These are what it would otherwise read from a GGUF file's general.sampling.
    neutral = "temp 1,top-k 0,top-p 1,min-p 0,repeat-penalty 1,repeat-last-n 64,mirostat 0"
    for flag in (*neutral.split(","), "xtc-probability 0", "samplers"):
        assert f"--{flag} " in flags
    assert stand_in.last["socket"] == stand_in.last["environment"]["XDG_CONFIG_HOME"] + "/http.sock"


async def test_settings_become_vllms_flags(stand_in):
    settings = {"slots": 2, "context": 48, "prefix_cache": False, "trust_remote_code": True}
    flags, info = await started(stand_in, args=("--enforce-eager",), **settings)
    for expected in (
        "--max-num-seqs 2",
        "--generation-config vllm",
        "--no-enable-prefix-caching --trust-remote-code --max-model-len 48 --enforce-eager --uds /",
    ):
        assert expected in flags
    assert (info.task, info.context, info.weight_bytes) == ("generate", 48, 1000)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (("bin/vllm",), "bin/vllm serve {}"),
        (("run.sh",), "run.sh serve {}"),
        (("bin/vllm", "serve"), "bin/vllm serve {}"),
        (("-m", "vllm.entrypoints.openai.api_server"), "api_server --model {}"),
    ],
)
async def test_vllm_is_given_the_model_as_its_command_takes_it(stand_in, ending, expected):
    flags, _ = await started(stand_in, command=(*stand_in.command, *ending))
    assert expected.format(stand_in.folder / "model --served-model-name") in flags


async def test_on_a_cpu_vllm_gets_a_modest_cache_and_a_context_to_match(stand_in):
    large = CONFIG | {"num_hidden_layers": 300, "max_position_embeddings": 2**17}
    (stand_in.folder / "model/config.json").write_text(json.dumps({"text_config": large}))
    _, info = await started(stand_in)
    assert (info.context, stand_in.last["environment"]["VLLM_CPU_KVCACHE_SPACE"]) == (16384, "2")


@pytest.mark.parametrize("flag", ["--gpu-memory-utilization", "--device-memory-utilization"])
async def test_vllms_cache_is_left_to_a_flag_that_sizes_it(stand_in, flag):
    await started(stand_in, args=(flag, "0.5"))
    assert "VLLM_CPU_KVCACHE_SPACE" not in stand_in.last["environment"]


async def test_an_embedding_model_is_known_by_its_files(stand_in, tmp_path):
    (tmp_path / "model/modules.json").write_text("[]")
    flags, info = await started(stand_in)
    assert ("--runner pooling" in flags, info.task) == (True, "embed")
    encoder = write_tiny_encoder(tmp_path / "encoder.gguf")
    flags, info = await started(stand_in, "llama-server", source=str(encoder))
    assert "--embeddings --batch-size 128 --ubatch-size 128 --host" in flags
    assert (info.task, info.context) == ("embed", 128)


async def test_memory_is_claimed_before_the_start_and_after(stand_in):
    await started(stand_in, "llama-server", cache_tokens=2**20, prefix_cache=False)
    (estimate, starts_before), (known, starts_after) = stand_in.claims
    assert (starts_before, starts_after) == (0, 1)
    # Two layers of keys and values, each of 32 numbers in 16 bits.
    assert known >= estimate > 2**20 * 2 * 2 * 32 * 2


async def test_no_key_proxy_or_setting_is_inherited(stand_in, monkeypatch):
    unwanted = "OPENAI_API_KEY TOKENRIG_ADMIN_KEY HF_TOKEN CONDA_TOKEN HTTPS_PROXY LLAMA_ARG_UI"
    for name in (*unwanted.split(), "VLLM_API_KEY", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "ours")
    flags, _ = await started(stand_in, env={"HF_HUB_OFFLINE": "0"})
    given = stand_in.last["environment"]
    assert [name for name in given if given[name] == "ours"] == ["CUDA_VISIBLE_DEVICES"]
    assert (given["VLLM_NO_USAGE_STATS"], given["HF_HUB_OFFLINE"]) == ("1", "0")
    assert len(given["VLLM_API_KEY"]) >= 32
    assert given["VLLM_API_KEY"] not in flags


@pytest.mark.parametrize(
    ("engine", "setting", "expected"),
    [
        ("vllm", {"args": ("--port", "1")}, "args may not hold --port. tokenrig chooses"),
        ("vllm", {"args": ("--api_key=secret",)}, "hold --api_key. tokenrig"),
        ("vllm", {"args": ("--api-k", "secret")}, "hold --api-k. tokenrig"),
        ("vllm", {"args": ("--grpc-port", "1")}, "hold --grpc-port."),
        ("vllm", {"args": ("--config", "a.yaml")}, "hold --config."),
        ("vllm", {"args": ("--max-model-len=9",)}, "Use the context setting"),
        ("vllm", {"command": ("vllm", "serve", "--uds", "a")}, "command may not hold --uds"),
        ("vllm", {"env": {"VLLM_API_KEY": "secret"}}, "env may not hold VLLM_API_KEY"),
        ("llama-server", {"args": ("--api-key", "secret")}, "hold --api-key."),
        ("llama-server", {"args": ("-np", "2")}, "Use the slots setting"),
        ("llama-server", {"env": {"LLAMA_ARG_API_PREFIX": "/a"}}, "hold LLAMA_ARG_API_PREFIX"),
        ("llama-server", {"env": {"A=B": "secret"}}, "can't name a variable"),
        ("llama-server", {"args": ("a\0",)}, "NUL"),
        ("llama-server", {"chat_template": "missing.jinja"}, "Cannot read missing.jinja"),
        ("llama-server", {"context": 4096}, "more than the model's 2048"),
        ("llama-server", {"command": ("/missing/program",)}, "is not an executable file"),
        ("vllm", {"command": (), "env": {"PATH": "/missing"}}, "not on PATH. Install it"),
    ],
)
async def test_wrong_settings_are_refused_before_a_start(stand_in, engine, setting, expected):
    with pytest.raises(InvalidInput, match=re.escape(expected)) as raised:
        await stand_in.start(engine, **setting)
    assert "secret" not in raised.value.message
    assert (stand_in.claims, stand_in.read("starts")) == ([], [])


async def test_a_program_that_cannot_be_run_is_named(stand_in, tmp_path):
    (script := tmp_path / "moved").write_text("#!/missing/python\n")
    script.chmod(0o700)
    with pytest.raises(Unavailable, match="moved could not be run"):
        await stand_in.start(command=(str(script),))


async def test_a_file_that_the_program_cannot_run_is_refused(stand_in, tmp_path):
    bare = write_tiny_gguf(tmp_path / "bare.gguf", "plain", tokenizer=False)
    with pytest.raises(CannotRun, match="has no vocabulary"):
        await stand_in.start("llama-server", source=str(bare))
    with pytest.raises(CannotRun, match="safetensors"):
        await stand_in.start("vllm", source=str(bare))
