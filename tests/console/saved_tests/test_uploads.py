import gzip
import time
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.support.saved_tests import PNG, add_upload
from tokenrig.console.saved_tests import document as definition
from tokenrig.console.uploads.upload_store import Upload
from tokenrig.store import tables
from tokenrig.store.database import Database
from tokenrig.store.documents import DocumentStore
from tokenrig.store.uploads import UploadParts


def send(visitor, name, content, kind="dataset", **more):
    query = urlencode({"name": name, "kind": kind, **more})
    return visitor.ask("POST", f"/api/uploads?{query}", content)


def test_a_file_of_several_parts_comes_back_whole_and_only_as_a_download(team):
    content = b"".join(b"<b>%d</b> %b\n" % (n, b"word " * 2000) for n in range(250))
    upload = send(team.ann, "page.html", content).json()
    assert (upload["rows"], upload["bytes"]) == (250, len(content))
    got = team.ann.ask("GET", f"/api/uploads/{upload['id']}/content")
    assert (got.body, got.headers["content-type"]) == (content, "application/octet-stream")
    assert got.headers["content-disposition"].startswith("attachment")


@pytest.mark.parametrize(
    ("name", "content", "kind", "said"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 3}\n', "dataset", "a.jsonl, line 2"),
        ("a.txt", b"caf\xe9\n", "dataset", "“File encoding”"),
        ("a.txt", b"", "dataset", "a.txt has no rows"),
        ("a.csv", b"prompt\nhello\n", "trace", "a.csv"),
        ("a.png", b"<svg xmlns='http://www.w3.org/2000/svg'/>", "image", "not a PNG"),
        ("..", b"hello\n", "dataset", "plain name"),
        ("a.txt.gz", gzip.compress((b"a" * 2**20 + b"\n") * 30), "dataset", "unpacks to over"),
        ("a.txt.gz", gzip.compress(b"a" + b"\n" * 2**25), "dataset", "unpacks to over"),
        ("a.txt.gz", gzip.compress(b"a\n" * 9)[:-9], "dataset", "gzip data is damaged"),
        ("a.txt", b"a\n" * (3 * 2**19 + 1), "dataset", "limit of 3 MiB"),
        ("a.txt", iter([b"a\n" * (3 * 2**19 + 1)]), "dataset", "limit of 3 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(team, name, content, kind, said):
    message = send(team.ann, name, content, kind).error["message"]
    assert said in message
    assert str(team.home) not in message
    assert not list(team.home.glob("scratch/*"))


def test_a_name_loses_its_folders_and_an_encoding_may_be_named(team):
    upload = send(team.ann, "../..\\~prompts.txt", b"caf\xe9\n", encoding="cp1252").json()
    assert (upload["name"], upload["rows"]) == ("prompts.txt", 1)


def test_columns_are_chosen_for_an_upload_and_again_in_its_test(team):
    content = b"question,passage\nWho left?,Ines left.\n"
    assert "Set “Columns to send” to" in send(team.ann, "a.csv", content).error["message"]
    upload = send(team.ann, "a.csv", content, columns="passage,question").json()
    body = {"name": "n", "target": team.target, "dataset": upload["id"]}
    assert "would not be sent" in team.ann.ask("POST", "/api/tests", body).error["message"]
    test = team.ann.api("POST", "/tests", body | {"options": {"columns": ["passage", "question"]}})
    line = team.ann.api("GET", f"/tests/{test['id']}/command")["line"]
    assert "--columns passage,question" in line


def test_an_image_is_served_as_what_its_bytes_are(team):
    image = add_upload(team.ann, "page.html", PNG, "image")
    got = team.ann.ask("GET", f"/api/uploads/{image}/content")
    assert (got.body, got.headers["content-type"]) == (PNG, "image/png")
    body = {"name": "n", "target": team.target, "dataset": image}
    assert "is no dataset" in team.ann.ask("POST", "/api/tests", body).error["message"]


def test_an_upload_is_its_owners_until_an_admin_puts_it_in_a_test(team):
    upload = add_upload(team.bob, "prompts.txt", b"hello\n")
    body = {"name": "n", "target": team.target}
    test = team.ann.api("POST", "/tests", body)["id"]
    assert team.ann.ask("GET", f"/api/uploads/{upload}").status == 404
    assert team.ann.ask("POST", "/api/tests", body | {"dataset": upload}).status == 400
    team.ann.api("POST", "/tests", body | {"options": {"extra": {"dataset": upload}}})
    assert team.ann.ask("GET", f"/api/uploads/{upload}").status == 404
    team.admin.api("PUT", f"/tests/{test}", body | {"dataset": upload})
    assert team.ann.page(f"/api/uploads/{upload}/content") == "hello\n"


def test_only_uploads_that_nothing_has_needed_for_a_while_are_swept(home):
    with closing(Database(home)) as database:
        parts, uploads = UploadParts(database), DocumentStore(database, tables.uploads, Upload)
        upload = Upload(name="a", kind="dataset", bytes=1)
        ids = {use: uploads.add(upload, None).id for use in ("test", "queued", "failed", "none")}
        for upload_id in ids.values():
            parts.write(upload_id, [b"a"])
        test = definition.Test(name="n", target="t", dataset=ids["test"])
        tests = DocumentStore(database, tables.tests, definition.Test)
        test_id = tests.add(test, None).id
        with database.transaction() as connection:
            for status in ("queued", "failed"):
                run = {"id": status, "status": status, "created_at": 0, "alive_at": 0}
                run |= {"stop_asked": False, "document": "{}", "cursor": "{}"}
                connection.execute(tables.runs.insert(), run)
                document = f'{{"trace":"{ids[status]}"}}'
                job = {"run_id": status, "queued_at": 0, "document": document}
                connection.execute(tables.jobs.insert(), job)

        def left_after(seconds):
            now = time.time() + seconds
            parts.sweep(now - 100, now)
            return {use for use, id in ids.items() if uploads.get(id) or list(parts.read(id))}

        assert left_after(0) == ids.keys()
        assert left_after(200) == {"test", "queued"}
        tests.remove(test_id)
        assert left_after(250) == {"test", "queued"}
        assert left_after(400) == {"queued"}
