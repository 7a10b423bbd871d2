import gzip
import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_wins_over_the_option(files, codec):
    content = "\ufeffprompt\r\ncafé 你好\r\n".encode(codec)
    assert files.prompts(content, "a.csv", encoding="cp1252") == ["café 你好"]


@pytest.mark.parametrize(("codec", "text"), [("cp1252", "café’s"), ("gbk", "你好")])
def test_a_code_page_is_never_guessed(files, codec, text):
    content = ("a plain line\r\n" * 3000 + text).encode(codec)
    message = files.refusal(content, "a.txt")
    assert message.startswith("a.txt, line 3001: the text is not UTF-8")
    assert "--encoding" in message
    assert files.prompts(content, "a.txt", encoding=codec)[-1] == text


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_named(files, codec):
    content = "hello\n".encode(codec)
    assert f"--encoding {codec}" in files.refusal(content, "a.txt")
    assert files.prompts(content, "a.txt", encoding=codec) == ["hello"]


def test_a_code_page_asked_of_utf8_is_warned_of(files):
    files.rows("café\n", "a.txt", encoding="cp1252")
    assert files.noted("looks like UTF-8")


@pytest.mark.parametrize("encoding", ["klingon", "base64", "idna", ""])
def test_an_unknown_encoding_is_refused(files, encoding):
    assert "is not known" in files.refusal("hi", "a.txt", encoding=encoding)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04rest", "xlsx"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "binary"),
        (b"prompt\nfine\nnot\0fine\n", "line 3: there is a NUL byte"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(b"prompt\nhi\n")[:-6], "gzip data is damaged"),
        (b"", "has no rows"),
        (b"\xef\xbb\xbf \r\n", "has no rows"),
    ],
    ids=["xlsx", "png", "nul", "lfs", "gzip", "empty", "blank"],
)
def test_what_is_not_text_is_named(files, content, cause):
    assert cause in files.refusal(content, "a.csv")


def test_a_missing_file_is_named(files):
    assert files.refusal(None, "gone.csv").startswith("Cannot read gone.csv: No such file")


def test_gzip_is_unpacked(files):
    assert files.prompts(gzip.compress(b"text\nhi\n"), "a.CSV.gz") == ["hi"]


def test_a_pipe_is_read(files):
    reading, writing = os.pipe()
    os.write(writing, b'{"prompt": "hi"}\n')
    os.close(writing)
    try:
        assert files.prompts(None, Path(f"/dev/fd/{reading}")) == ["hi"]
    finally:
        os.close(reading)


def test_files_joined_with_their_marks_are_read(files):
    assert files.prompts('\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n') == ["a", "b"]
