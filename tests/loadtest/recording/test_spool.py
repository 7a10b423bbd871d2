import pytest

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Exchange, Fault, Sent
from tokenrig.loadtest.recording import spool
from tokenrig.loadtest.recording.spool import SpoolWriter, discard_before, read_spool, segments


def sent(number, size=10):
    exchange = Exchange(1, 2, 3, 200, {b"a": b"\xff"}, b"x" * size, b"", Fault("stalled", "why"))
    return Sent(0, False, number, 0, 0, 0, None, 1, None, b"{}", exchange)


def test_each_is_read_once_as_the_files_grow_and_old_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 1000)
    writers, cursor, read = [SpoolWriter(tmp_path, sender) for sender in (0, 1)], {}, []
    written = [sent(number, 300) for number in range(100)]
    for number, each in enumerate(written):
        writers[number % 2].add(each)
        if number % 9 == 0:
            read += read_spool(tmp_path, cursor)
            discard_before(tmp_path, cursor)
    assert sorted(read, key=lambda each: each.number) == written
    assert len(segments(tmp_path)) == 2


def test_a_record_cut_at_any_byte_is_read_only_once_it_is_whole(tmp_path):
    SpoolWriter(tmp_path, 0).add(sent(0))
    ((_, _, path),) = segments(tmp_path)
    data, cursor = path.read_bytes(), {}
    assert list(read_spool(tmp_path, cursor)) == [sent(0)]
    for place in range(len(data)):
        path.write_bytes(data + data[:place])
        assert list(read_spool(tmp_path, cursor)) == []
    path.write_bytes(data * 2)
    assert list(read_spool(tmp_path, cursor)) == [sent(0)]


@pytest.mark.parametrize("rubbish", [b"\0" * 99, b"\xff" * 99, b"\x05\0\0\0hello"])
def test_what_a_power_cut_leaves_at_the_end_is_passed_over(tmp_path, rubbish):
    SpoolWriter(tmp_path, 0).add(sent(0))
    ((_, _, path),) = segments(tmp_path)
    path.write_bytes(path.read_bytes() + rubbish)
    assert list(read_spool(tmp_path, {})) == [sent(0)]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(TokenrigError, match=r"missing.*TOKENRIG_HOME"):
        SpoolWriter(tmp_path / "missing", 0).add(sent(0))
