import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json_object, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_editors_encodings_and_line_ends_read_alike(tmp_path, mark, encoding, newline):
    (tmp_path / "f").write_bytes(f"{mark}é{newline}满{newline}".encode(encoding))
    assert read_text(tmp_path / "f") == "é\n满\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{\n"é": 1}'.encode("cp1252"), ", line 2, is not UTF-8. Save"),
        ("{}".encode("utf-16-le"), " is not UTF-8 text. Save"),
        (b"", " is not valid JSON"),
        (b'{\n"a": 1 "b": 2}', " is not valid JSON.*line 2"),
        (b"[" * 100_000, " is not valid JSON"),
        (b"[]", " must hold a JSON object"),
    ],
    ids=["cp1252", "unmarked utf-16", "empty", "syntax", "nesting", "list"],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, data, message):
    (tmp_path / "f.json").write_bytes(data)
    with pytest.raises(InvalidInput, match=f"f.json{message}"):
        read_json_object(tmp_path / "f.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
