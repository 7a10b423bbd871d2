import itertools

import pytest

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.exchange import Exchange, Sent
from tokenrig.loadtest.sender.process import Outbox
from tokenrig.protocol.secrets import Secrets


@pytest.mark.parametrize(
    ("fails", "saved"),
    [(lambda attempt: attempt % 4 == 3, 10), (lambda attempt: attempt >= 3, 3)],
    ids=["each file is small", "the disk is full"],
)
def test_the_last_flush_saves_all_that_it_can_and_reports_the_error(fails, saved):
    kept, attempts = [], itertools.count()

    def keep(sent):
        if fails(next(attempts)):
            raise TokenrigError("No room")
        kept.append(sent.number)

    outbox = Outbox(keep, Secrets())
    for number in range(10):
        outbox.put(Sent(0, False, number, 0, 0, 0, None, 1, None, b"{}", Exchange(1, 2)))
    with pytest.raises(TokenrigError, match="No room"):
        outbox.flush()
    assert kept == list(range(saved))
