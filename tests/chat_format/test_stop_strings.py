import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.chat_format.stop_strings import StopStrings


def run(stops, pieces):
    matcher, released = StopStrings(stops), []
    for piece in pieces:
        released.append(matcher.feed(piece))
        if matcher.matched is not None:
            break
    return [*released, matcher.flush()], matcher.matched


@pytest.mark.parametrize(
    ("stops", "pieces", "released", "matched"),
    [
        (["\n"], ["ok", "!\n"], ["ok", "!", ""], "\n"),
        (["Ann:"], ["Ann", "!"], ["", "Ann!", ""], None),
        (["END"], ["the ", "EN"], ["the ", "", "EN"], None),
        (["aab"], ["a", "a", "a", "b!"], ["", "", "a", "", ""], "aab"),
        (["abcd", "bc"], ["abcd"], ["a", ""], "bc"),
        (["c", "bc"], ["abc"], ["a", ""], "bc"),
        ([""], ["a"], ["a", ""], None),
        ([], ["a"], ["a", ""], None),
    ],
)
def test_text_is_released_once_and_as_soon_as_it_is_safe(stops, pieces, released, matched):
    assert run(stops, pieces) == (released, matched)


@given(st.lists(st.text("ab满", min_size=1, max_size=4), max_size=3), st.lists(st.text("ab满c")))
def test_how_the_text_is_split_makes_no_difference(stops, pieces):
    text = "".join(pieces)
    expected = (text, None)
    for end in range(len(text), 0, -1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            expected = (text[: end - len(stop)], stop)
    for split in (pieces, [text], list(text)):
        released, matched = run(stops, split)
        assert ("".join(released), matched) == expected
