import pytest

from tokenrig.core.errors import Unavailable
from tokenrig.models.cache import entry, making


@pytest.mark.parametrize("label", ["../../up", "owner/model:Q4", "满" * 300, "a" * 300, ""])
def test_any_label_gives_a_file_inside_the_cache(cache, label):
    target = entry("kind", label, 1, ".bin")
    with making(target) as scratch:
        scratch.write_text("made")
    assert target.parent == cache / "kind"
    assert target.read_text() == "made"
    assert target != entry("kind", label, 2, ".bin")


def test_a_cache_that_cannot_be_made_names_its_variable(cache):
    cache.write_text("a file is in the way")
    with pytest.raises(Unavailable, match="TOKENRIG_CACHE"), making(entry("kind", "a", 1, ".bin")):
        pass


def test_an_unreadable_input_is_not_blamed_on_the_cache(tmp_path):
    with pytest.raises(FileNotFoundError), making(entry("kind", "a", 1, ".bin")):
        (tmp_path / "input").read_bytes()
