"""The plugin that orders and selects test files, tried on a small suite of its own."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import durations

CONFTEST = """
from support import durations
pytest_addoption = durations.add_options
def pytest_configure(config):
    config.pluginmanager.register(durations.Durations(config))
"""
RECORDED = {"test_a.py": 1, "test_b.py": 500, "test_gone.py": 2}


@pytest.fixture
def run(tmp_path):
    """Runs pytest, and returns the files whose tests passed, in order."""
    (tmp_path / "support").mkdir()
    shutil.copy(durations.__file__, tmp_path / "support")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "durations.json").write_text(json.dumps(RECORDED))
    for name in ("a", "b", "new"):
        (tmp_path / f"test_{name}.py").write_text("def test(): pass")

    def run(option):
        command = [sys.executable, "-m", "pytest", "-v", option]
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        out = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
        return [line.partition("::")[0] for line in out.splitlines() if "PASSED" in line]

    return run


def test_the_longest_file_runs_first_and_the_record_is_updated(run, tmp_path):
    assert run("--record-durations") == ["test_b.py", "test_a.py", "test_new.py"]
    record = json.loads((tmp_path / "durations.json").read_text())
    assert list(record) == ["test_a.py", "test_b.py", "test_new.py"]
    assert record["test_b.py"] < RECORDED["test_b.py"]


def test_a_quick_run_has_the_short_files_and_the_new_ones(run, tmp_path):
    assert run("--quick") == ["test_a.py", "test_new.py"]
    assert json.loads((tmp_path / "durations.json").read_text()) == RECORDED
