from hypothesis import given
from hypothesis import strategies as st

from tokenrig.chat_format.special_token_marks import MARK, Markers

TEXT = st.text("<a|>")
MARKERS = st.lists(st.text("<a|>", min_size=2, max_size=4), max_size=4)


@given(MARKERS, TEXT, TEXT)
def test_defused_text_holds_no_marker_and_comes_back_whole(texts, before, after):
    markers, typed = Markers(texts), before + "".join(texts) + after
    assert markers.split(markers.escape(typed)) == [typed]


@given(MARKERS, TEXT)
def test_only_text_with_a_marker_is_changed(texts, typed):
    assert (Markers(texts).escape(typed) != typed) == any(text in typed for text in texts)


def test_a_templates_markers_are_found_longest_first():
    markers = Markers(["<a>", "<a>>"])
    assert markers.split(f"<a>>{markers.escape('x<a>')}<a>") == ["", "<a>>", "x<a>", "<a>", ""]


def test_keys_and_nested_values_are_defused():
    marked = f"<{MARK}a>"
    assert Markers(["<a>"]).escape({"<a>": [1, None, "<a>"]}) == {marked: [1, None, marked]}
