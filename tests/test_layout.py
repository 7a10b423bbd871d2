"""Benchmarks may use tests/support. No other import goes between the two folders."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def files_importing(modules, folder):
    statement = re.compile(rf"^\s*(from|import) {modules}", re.MULTILINE)
    return [path for path in (ROOT / folder).rglob("*.py") if statement.search(path.read_text())]


def test_tests_import_nothing_from_benchmarks():
    assert files_importing(r"benchmarks\b", "tests") == []


def test_benchmarks_import_only_the_support_code_of_the_tests():
    assert files_importing(r"tests\b(?!\.support\b)", "benchmarks") == []
    assert files_importing(r"tests\.support\b", "benchmarks") != []
