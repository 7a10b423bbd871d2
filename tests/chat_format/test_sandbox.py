import pytest
from jinja2.exceptions import SecurityError

from tokenrig.chat_format.template import compile_template


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (strftime_now | attr('__globals__')).keys() }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}",
        "{{ messages.pop() }}",
        "{{ messages[0].update(role='system') }}",
        "{{ dict.update(messages[0], role='system') }}",
        "{{ dict.mro() }}",
        "{{ namespace(__html__=lipsum) | safe }}",
        "{% set ns = namespace() %}{% set ns.__html__ = lipsum %}",
    ],
)
def test_a_template_reaches_no_internals_and_changes_no_input(source):
    with pytest.raises(SecurityError):
        compile_template(source).render(messages=[{"role": "user"}])


def test_a_template_reads_no_files(tmp_path):
    (tmp_path / "private").write_text("private")
    with pytest.raises(TypeError, match="no loader"):
        compile_template("{% include path %}").render(path=str(tmp_path / "private"))


def test_huge_ranges_are_refused():
    with pytest.raises(OverflowError):
        compile_template("{{ range(10 ** 9) | length }}").render()


def test_a_template_may_change_a_list_of_its_own():
    template = compile_template(
        "{% set ids = [1] %}{% set _ = ids.append(2) %}{{ ids.pop(0) }}{{ ids }}"
    )
    assert [template.render(), template.render()] == ["1[2]", "1[2]"]
    with pytest.raises(SecurityError):
        compile_template("{{ [given][0].append(1) }}").render(given=[])
