"""The entry point of a run's process. It does what `tokenrig bench` does, for a queued test."""

import contextlib

import msgspec

from tokenrig.config.machine import home_folder
from tokenrig.console.context import ConsoleContext
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.console.saved_tests.launch import prepare_launch
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.plan import Plan, make_plan
from tokenrig.loadtest.run_folder import RunFolder
from tokenrig.loadtest.runner.preparation import prepare_run
from tokenrig.loadtest.runner.watcher import Watcher
from tokenrig.process.channel import Channel
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database
from tokenrig.store.jobs import Job


class RunSpec(msgspec.Struct, frozen=True):
    setup: Setup
    run_id: str
    test: str

    @classmethod
    def of(cls, setup: Setup, job: Job) -> "RunSpec":
        return cls(msgspec.structs.replace(setup, admin_key=""), job.run_id, job.document)


class Prepared(msgspec.Struct, frozen=True):
    """The process's report that the run is ready, or why it can't start.

    No load is sent until the console answers True, so until then it can simply kill the process.
    """

    refusal: str | None = None


def run(channel: Channel) -> None:
    run_spec = channel.receive_one(RunSpec)
    with contextlib.ExitStack() as stack:
        try:
            ready = stack.enter_context(prepare_run(_plan(run_spec), Watcher(), run_spec.run_id))
        except TokenrigError as error:
            channel.send(Prepared(reworded(error.message)))
        except OSError as error:
            channel.send(Prepared(f"The run's files could not be written: {error.strerror}."))
        else:
            channel.send(Prepared())
            if channel.receive_one(bool):
                ready.execute()


def _plan(run_spec: RunSpec) -> Plan:
    home = home_folder()
    with (
        contextlib.closing(Database(home)) as database,
        contextlib.closing(RunFolder.lent(home, run_spec.run_id)) as folder,
    ):
        # The test's files go into the run's folder, so that they are deleted with it.
        files = folder.path / "files"
        files.mkdir()
        test = msgspec.json.decode(run_spec.test, type=Test)
        launch = prepare_launch(test, ConsoleContext(run_spec.setup, home, database), files)
    return make_plan(launch.options, launch.environment, files)
