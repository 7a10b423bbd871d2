import json

import pytest

from tokenrig.core.install_hints import install_line

GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("record", "origin"),
    [
        ({"url": "ssh://git@host/t.git"} | GIT, "git+ssh://git@host/t.git@abc"),
        ({"url": "https://a-token@host/t.git"} | GIT, "git+https://host/t.git@abc"),
        ({"url": "file:///t.whl", "archive_info": {}}, "file:///t.whl"),
        ({"url": "file:///t", "dir_info": {"editable": True}}, None),
        ({}, None),
        (None, None),
    ],
)
def test_an_extra_comes_from_where_tokenrig_did(record, origin, tmp_path, monkeypatch):
    folder = tmp_path / "tokenrig-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: tokenrig\nVersion: 1\n")
    if record is not None:
        (folder / "direct_url.json").write_text(json.dumps(record))
    monkeypatch.syspath_prepend(tmp_path)
    line = install_line("ray")
    assert 'pip install ".[ray]"' in line
    assert f'pip install "tokenrig[ray] @ {origin}"' in line if origin else "@" not in line
