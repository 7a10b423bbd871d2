import errno
import io

import pytest

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.spool import Spool, temporary_spool

SMALL = Exchange(1, 2, 3, 200, {b"a": b"\xff"}, b"body", b"", Fault("stalled", "why"))
LARGE = Exchange(4, 5, body=b"x" * 1_000_000)


def test_exchanges_come_back_as_they_went_in():
    with temporary_spool() as spool:
        for exchange in (SMALL, LARGE, SMALL):
            spool.add(exchange)
        assert list(spool) == [SMALL, LARGE, SMALL]


def test_a_full_disk_is_named_and_loses_only_what_did_not_fit():
    class SmallDisk(io.BytesIO):
        space = 1000

        def write(self, data):
            if self.tell() >= self.space:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:500])

    spool = Spool(SmallDisk())
    spool.add(SMALL)
    with pytest.raises(TokenrigError, match=r"No space left.*TMPDIR"):
        spool.add(LARGE)
    SmallDisk.space = 10**7
    spool.add(LARGE)
    assert list(spool) == [SMALL]
