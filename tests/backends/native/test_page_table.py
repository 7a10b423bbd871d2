"""Whatever the scheduler's cache does, each sequence reads its own tokens and the pages suffice."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.backends.native.abi import PAGE
from tokenrig.backends.native.backend import PageTable, pages_for, pool_pages

SEQUENCES, CAPACITY = 4, 160
seq_ids = st.integers(0, SEQUENCES - 1)
actions = st.tuples(
    st.sampled_from(["extend", "extend", "share", "cut"]), seq_ids, seq_ids, st.integers(1, 70)
)


@given(st.lists(actions, min_size=30, max_size=80))
def test_sequences_keep_their_tokens(script):
    count = pool_pages(CAPACITY, SEQUENCES)
    table = np.zeros((SEQUENCES, pages_for(CAPACITY)), np.int32)
    pages, memory = PageTable(table, count), np.zeros((count, PAGE), int)
    held, serial = [[] for _ in table], 0
    for action, one, other, size in script:
        tokens = held[one]
        if action == "extend" and len({t for some in held for t in some}) + size <= CAPACITY:
            copies = []
            pages.extend(one, size, copies)
            memory[copies[1::2]] = memory[copies[::2]]
            for _ in range(size):
                serial += 1
                memory[table[one, len(tokens) // PAGE], len(tokens) % PAGE] = serial
                tokens.append(serial)
        elif action == "share" and one != other:
            pages.truncate(other, 0)
            held[other] = tokens[: max(0, len(tokens) - size // 4)]
            pages.share(one, other, len(held[other]))
        elif action == "cut":
            del tokens[-size:]
            pages.truncate(one, len(tokens))
        for row, expected in zip(table, held, strict=True):
            assert memory[row].ravel()[: len(expected)].tolist() == expected
