"""Small and read-only disks, mounted in a namespace of the test's own. They bind root too."""

import subprocess

import pytest

from tests.support.server import TOKENRIG, environment


def _may_mount():
    probe = "unshare -rm mount -t tmpfs tmpfs /tmp"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


needs_mounts = pytest.mark.skipif(not _may_mount(), reason="needs a mount namespace")


def with_mounts(script, folder, command=TOKENRIG, **variables):
    """Runs a shell script in which "$@" is the command."""
    return subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *command],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=240,
    )
