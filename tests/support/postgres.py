"""A PostgreSQL server of the tests' own, in a temporary folder, on a unix socket alone."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.server import wait_until

USER, PASSWORD = "rig", "hunter2-of-the-tests"
_SETTINGS = {
    "listen_addresses": "",
    "port": 5432,
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "16MB",
    "jit": "off",
}


def programs():
    """The folder of the server's programs, which Debian keeps off the PATH."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    if initdb := next(filter(None, found), None):
        return Path(initdb).resolve().parent
    reason = "needs PostgreSQL's server: there is no initdb on the PATH or in /usr/lib/postgresql"
    if os.environ.get("TOKENRIG_TESTS_NEED_POSTGRES"):
        pytest.fail(reason)
    pytest.skip(reason)


class Postgres:
    def __enter__(self):
        self._programs, self._serials, self._process = programs(), itertools.count(), None
        # Not pytest's folder: that is closed to other users, and too long for a socket's path.
        self.folder = Path(tempfile.mkdtemp(prefix="pg", dir="/tmp"))
        self._as = {"cwd": self.folder, "env": {"LC_ALL": "C"}, "stdin": subprocess.DEVNULL}
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _create(self):
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = f"-D data -U {USER} --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        command = [self._programs / "initdb", *options.split()]
        made = subprocess.run(command, capture_output=True, text=True, **self._as)
        assert made.returncode == 0, made.stderr

    def start(self):
        settings = _SETTINGS | {"unix_socket_directories": self.folder}
        command = [self._programs / "postgres", "-D", "data"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)

        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(psycopg.OperationalError):
                return self.rows(self.url("postgres"), "SELECT 1")
            return False

        wait_until(answers)

    def stop(self, *, crash=True):
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)

    @contextlib.contextmanager
    def away(self, *, crash=True):
        self.stop(crash=crash)
        try:
            yield
        finally:
            self.start()

    def url(self, name):
        return f"postgresql://{USER}:{PASSWORD}@/{name}?host={self.folder}&port=5432"

    def new_database(self, options=""):
        """Gives its URL."""
        name = f"store{next(self._serials)}"
        self.rows(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    @staticmethod
    def rows(url, sql):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []
