from pathlib import Path

from tokenrig.models.cache import entry, making
from tokenrig.models.conversions import discard
from tokenrig.models.leftovers import sweep
from tokenrig.models.prepare import prepare


def test_an_abandoned_conversion_is_removed_and_a_running_one_is_not():
    with making(entry("converted", "running", 1, ".gguf")) as running:
        running.write_text("half")
        (abandoned := entry("converted", "abandoned", 1, ".partial")).write_text("half")
        (someones := running.with_name("notes.partial")).write_text("half")
        sweep()
        assert (running.exists(), abandoned.exists(), someones.exists()) == (True, False, True)


def test_a_conversion_is_discarded_even_if_its_source_is_gone_but_not_if_it_was_imported(llama):
    imported = prepare(str(llama)).gguf
    other = prepare(str(llama), "f16")
    llama.rename(llama.with_name("moved"))
    assert discard(str(llama), [imported]) >= other.weight_bytes
    assert (Path(imported).exists(), Path(other.gguf).exists()) == (True, False)
