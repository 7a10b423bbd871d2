import pytest

from tokenrig.config.file import load_settings
from tokenrig.core.errors import InvalidInput
from tokenrig.tuning.config_output import edit_for

WINNER = {"source": "o/m", "engine": "openvino", "weights": "q8_0", "batch_tokens": 2048}
BEFORE = """\
# Ours.
[models.chat]
source   = 'o/m'  # small
aliases = ["gpt"]
mlock = true  # we swap
weights = "f16"  # as shipped

# The other one.
[models.other]
source = "o/n"
"""
AFTER = """\
# Ours.
[models.chat]
source   = 'o/m'  # small
aliases = ["gpt"]
weights = "q8_0"  # as shipped
engine = "openvino"
batch_tokens = 2048
# mlock (removed): we swap

# The other one.
[models.other]
source = "o/n"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokenrig.toml"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_winners_settings_change(path, ending, encoding):
    path.write_bytes(BEFORE.replace("\n", ending).encode(encoding))
    edit = edit_for(path, "gpt", WINNER)
    assert edit.content == AFTER.replace("\n", ending).encode(encoding)
    assert edit.removed == ["mlock"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[server]\nkeepalive = 5 # no line end",
        '[models]\nchat = {source = "o/m", mlock = true, threads = 3} # inline\n',
        '[models]\nchat.source = "o/m"\nchat.mlock = true\n',
        '[models.chat]\nsource = "o/m"\n[models.chat.defaults]\ntop_k = 3\n',
        '[models.chat]\nsource = "o/m"\n[server]\n[models.chat.defaults]\ntop_k = 3\n',
        '[models.chat]\nsource = "o/m"\nengine = "vllm"\nargs = ["-x"]\n[models.chat.env]\nA = "b"',
    ],
)
def test_any_layout_ends_with_the_winner(path, text):
    path.write_text(text)
    path.write_bytes(edit_for(path, "chat", WINNER).content)
    model = load_settings(path).models["chat"]
    assert (model.engine, model.batch_tokens, model.threads) == ("openvino", 2048, None)
    assert model.defaults.top_k == (3 if "top_k" in text else None)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[models.chat", "not valid TOML"),
        ('[models.chat]\nsource = "o/m"\nslot = 1', "unknown key"),
        ('[models.chat]\nsource = "o/else"', "chat is o/else, not o/m"),
        ('models = {other = {source = "o/n"}}', "can't be edited safely"),
    ],
)
def test_a_file_that_cannot_take_the_winner_is_refused(path, text, said):
    path.write_text(text)
    with pytest.raises(InvalidInput, match=said):
        edit_for(path, "chat", WINNER)
