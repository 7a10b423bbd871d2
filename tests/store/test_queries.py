"""Where the two databases differ by nature, and the store must not."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stored_runs import failure, record
from tokenrig.core.errors import Conflict
from tokenrig.store import tables
from tokenrig.store.digests import DigestStore
from tokenrig.store.documents import DocumentStore
from tokenrig.store.jobs import JobStore, RunFilter
from tokenrig.store.records import Transcript
from tokenrig.store.requests import FAILED, RequestFilter, RequestKey, RequestStore
from tokenrig.store.runs import REMOVED, RunStore
from tokenrig.store.uploads import UploadParts
from tokenrig.store.users import UserStore

AWKWARD = st.lists(st.sampled_from([*"\0\ud800\udfff\uffff\\%é😀", "0000", "d800"])).map("".join)


def stored(database, records):
    runs = RunStore(database)
    runs.create("r", "{}")
    runs.add_requests("r", records, "{}")
    return runs


def at_once(work, arguments):
    together = threading.Barrier(len(arguments))

    def start(argument):
        together.wait()
        return work(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(start, arguments))


def test_any_text_comes_back_and_finds_itself(database):
    runs, requests = stored(database, []), RequestStore(database)
    numbers = iter(range(10**6))

    @settings(max_examples=25)
    @given(AWKWARD)
    def check(text):
        kept = failure(next(numbers), 0.0, text, text, transcript=Transcript(b"\0\xff"))
        runs.add_requests("r", [kept], "{}")
        assert requests.one("r", RequestKey.of(kept)) == kept
        assert requests.count(RequestFilter("r", outcome=text)) > 0
        assert runs.find(f"r\0{text}") == []

    check()


def test_a_search_is_literal_and_ignores_case(database):
    names = ["a\0b", r"a\u0000b", "100%", "a_b", "Big/Model", "naïve 😀", None]
    for place, name in enumerate(names):
        document = msgspec.json.encode({"name": name, "settings": {"model": "Llama"}})
        RunStore(database).create(f"id-f{place}", document.decode())

    def found(search):
        return sorted(
            int(run.id[-1]) for run, _ in JobStore(database).find(RunFilter(search=search))
        )

    searches = ["\0b", "\\u0000", "%", "_", "g/m", "ïve 😀", "F6", "null", "name", "\ud800"]
    assert list(map(found, searches)) == [[0], [1], [2], [3], [4], [5], [6], [], [], []]
    assert len(found("llama")) == len(RunStore(database).find("ID-F")) == len(names)


def test_numbers_keep_their_64_bits(database):
    large = record(2**62, 0.1 + 0.2, user=2**40, input_tokens=2**63 - 1, cached_tokens=-(2**53))
    runs, requests = stored(database, [record(1, 0.0), large]), RequestStore(database)
    assert requests.one("r", RequestKey.of(large)) == large
    assert requests.neighbours("r", RequestKey(0, False, 2**61)) == (
        (0, False, 1),
        RequestKey.of(large),
    )
    assert requests.page(RequestFilter("r"), "user", descending=True, skip=2**40, size=1) == []
    assert JobStore(database).find(RunFilter(), 2**31, 5) == []
    assert len(runs.find(limit=10**30)) == 1


@pytest.mark.parametrize(("descending", "order"), [(False, [3, 1, 0, 2]), (True, [1, 3, 0, 2])])
def test_null_and_nan_come_last(database, descending, order):
    figures = [None, math.inf, math.nan, 1.0]
    stored(database, [record(n, n, tpot_ms=figure) for n, figure in enumerate(figures)])
    page = RequestStore(database).page(
        RequestFilter("r"), "tpot_ms", descending=descending, skip=0, size=9
    )
    assert [each.number for each in page] == order
    assert page[-1].tpot_ms is None


def test_requests_are_counted_and_read_on_from_any_of_them(database):
    records = [record(1, 0.0), failure(2, 0.0), record(0, 0.0, warmup=True), record(0, 1.5)]
    runs, requests = stored(database, records[::-1]), RequestStore(database)
    for place, last in enumerate([None, *records]):
        assert list(runs.records("r", transcripts=True, after=last)) == records[place:]
    assert requests.count(RequestFilter("r", outcome=FAILED)) == 1
    assert requests.count_before("r", 0, 1) == 3
    assert requests.numbers_since("r", 0, 1, ["start_s"]) == [(1.5, True, False)]


def test_users_who_come_at_once_have_one_admin_and_a_fixed_order(database, home):
    users, names = UserStore(database, home), ["a-z", "a.b", "ab", "z", "é"]
    added = at_once(lambda name: users.add(name, "hash", admin=False), names)
    assert sum(user.admin for user in added) == 1
    assert [user.name for user in users.all()] == names
    with pytest.raises(Conflict, match="already"):
        users.add("z", "hash", admin=False)


def test_admins_who_remove_each_other_leave_one(database, home):
    users = UserStore(database, home)

    def remove(user):
        try:
            users.remove(user.id, keep_an_admin=True)
        except Conflict:
            return user
        return None

    spared = at_once(remove, [users.add(name, "hash", admin=True) for name in "abcd"])
    assert len(users.all()) == 1
    assert list(filter(None, spared)) == users.all()


def test_a_session_ends_with_its_password(database, home):
    users = UserStore(database, home)
    ada = users.add("ada", "old", admin=False)
    assert users.begin_session("hers", math.inf, ada.id, "old")
    assert users.begin_session("key", math.inf, None, None)
    assert (users.in_session("hers"), users.is_key_session("key")) == (ada, True)
    users.set_password(ada.id, "new")
    assert not users.begin_session("late", math.inf, ada.id, "old")
    assert users.in_session("hers") is None


def test_many_may_digest_and_then_remove_one_run_at_once(database):
    runs, digests = stored(database, [record(n, n) for n in range(600)]), DigestStore(database)
    at_once(lambda content: digests.replace("r", 0, {"k": content}), [b"\0", b"b", b"c"])
    assert digests.kinds("r") == {(0, "k")}
    at_once(runs.remove, "rrr")
    assert (runs.with_status(REMOVED), digests.get("r", 0, "k")) == ([], None)


def test_a_sweep_spares_the_uploads_that_are_in_use(database):
    uploads, parts = DocumentStore(database, tables.uploads, str), UploadParts(database)
    saved, queued, unused = (uploads.add("\0", None).id for _ in range(3))
    for upload in (saved, unused):
        parts.write(upload, [b"\0\xff", b"b"])
    DocumentStore(database, tables.tests, str).add(saved, None)
    JobStore(database).add("r", "{}", queued, owner_id=None, test_id=None, most=1)
    parts.sweep(1e11, 2e11)
    assert {kept.id: kept.value for kept in uploads.owned_by(None)} == {saved: "\0", queued: "\0"}
    assert (list(parts.read(saved)), list(parts.read(unused))) == ([b"\0\xff", b"b"], [])
