import json

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.models.tokenizer_config import read_description

TOOLS, DEFAULT = {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}


def read(folder, **files):
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return read_description(folder)


@pytest.mark.parametrize(
    ("files", "template"),
    [
        ({}, None),
        ({"tokenizer_config": {"chat_template": ""}}, None),
        ({"tokenizer_config": {"chat_template": "usual"}}, "usual"),
        ({"tokenizer_config": {"chat_template": [TOOLS, DEFAULT]}}, "usual"),
        ({"tokenizer_config": {"chat_template": [TOOLS]}}, "tools"),
        (
            {
                "tokenizer_config": {"chat_template": None},
                "chat_template": {"chat_template": "own"},
            },
            "own",
        ),
    ],
)
def test_the_template_is_found_wherever_it_is_kept(tmp_path, files, template):
    assert read(tmp_path, **files).chat_template == template


def test_a_template_file_wins(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read(tmp_path, tokenizer_config={"chat_template": "older"}).chat_template == "a\nb"


def test_special_tokens_are_gathered_from_every_form(tmp_path):
    description = read(
        tmp_path,
        special_tokens_map={"bos_token": {"content": "<s>"}, "eos_token": "<older>"},
        tokenizer_config={
            "bos_token": None,
            "eos_token": {"__type": "AddedToken", "content": "</s>"},
            "add_bos_token": True,
            "additional_special_tokens": ["<a>", {"content": "<b>"}],
            "extra_special_tokens": {"image_token": "<i>"},
        },
    )
    assert description.named_tokens == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "image_token": "<i>",
    }
    assert description.other_special_tokens == ["<a>", "<b>"]


def test_end_tokens_come_from_both_configurations(tmp_path):
    files = {"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": [7, 8, -1]}}
    assert read(tmp_path, **files).end_ids == {0, 7, 8}


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template": 5},
        {"chat_template": ["text"]},
        {"added_tokens_decoder": ["<a>"]},
        {"added_tokens_decoder": {"x": {"content": "<a>"}}},
        {"added_tokens_decoder": {"1": {}}},
        {"additional_special_tokens": "<a>"},
    ],
    ids=str,
)
def test_a_wrong_shape_names_the_file_and_key(tmp_path, settings):
    with pytest.raises(InvalidInput, match=f"tokenizer_config.json: {next(iter(settings))}"):
        read(tmp_path, tokenizer_config=settings)
