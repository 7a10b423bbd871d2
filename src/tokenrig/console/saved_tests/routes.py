"""The API calls of saved tests, under /api/tests."""

import msgspec
from starlette.responses import Response

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.route import Route
from tokenrig.console.saved_tests.command import Command, command_for
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.launch import MESSAGES_FILE, messages_file
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.console.saved_tests.validation import check_fields
from tokenrig.console.targets.target_store import TargetStore
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import NotFound
from tokenrig.store.documents import StoredDocument


class SavedTest(Test, frozen=True, kw_only=True):
    id: str
    owner_id: str | None
    created_at: float
    updated_at: float


class TestList(msgspec.Struct, frozen=True):
    data: list[SavedTest]


class SavedTestRoutes:
    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._saved_tests = context, SavedTestStore(context)
        self._targets, self._upload_store = TargetStore(context), UploadStore(context)

    def routes(self) -> list[Route]:
        one = "/api/tests/{test_id}"
        return [
            Route("GET", "/api/tests", self.list_tests, "user"),
            Route("POST", "/api/tests", self.add_test, "user"),
            Route("POST", "/api/tests/command", self.command_of_unsaved, "user"),
            Route("GET", one, self.show_test, "user"),
            Route("PUT", one, self.change_test, "user"),
            Route("DELETE", one, self.delete_test, "user"),
            Route("POST", f"{one}/copies", self.duplicate_test, "user"),
            Route("GET", f"{one}/command", self.command_of_test, "user"),
            Route("POST", f"{one}/command", self.command_of_change, "user"),
            Route("GET", f"{one}/messages", self.messages, "user", gives=("application/jsonl",)),
        ]

    def list_tests(self, principal: Principal) -> TestList:
        """List your tests, the last changed first. An admin sees everyone's."""
        return TestList(list(map(_saved, self._saved_tests.all(principal))))

    def add_test(self, principal: Principal, body: Test) -> SavedTest:
        """Check a test and save it."""
        return _saved(self._saved_tests.add(principal, body))

    def show_test(self, principal: Principal, test_id: str) -> SavedTest:
        """Show a test."""
        return _saved(self._saved_tests.visible(principal, test_id))

    def change_test(self, principal: Principal, test_id: str, body: Test) -> SavedTest:
        """Replace a test. Runs that are queued already keep it as it was."""
        return _saved(self._saved_tests.change(principal, test_id, body))

    def delete_test(self, principal: Principal, test_id: str) -> SavedTest:
        """Delete a test. Its runs are kept."""
        stored = self._saved_tests.visible(principal, test_id)
        self._saved_tests.remove(principal, test_id)
        return _saved(stored)

    def duplicate_test(self, principal: Principal, test_id: str) -> SavedTest:
        """Save a copy of a test as your own."""
        return _saved(self._saved_tests.duplicate(principal, test_id))

    def command_of_test(self, principal: Principal, test_id: str) -> Command:
        """Give the `tokenrig bench` command that does the same as a test."""
        return self._command(self._saved_tests.visible(principal, test_id).value)

    def command_of_unsaved(self, principal: Principal, body: Test) -> Command:
        """Check the fields of a new test and give its command, without saving it."""
        check_fields(body, self._context, principal, None)
        return self._command(body)

    def command_of_change(self, principal: Principal, test_id: str, body: Test) -> Command:
        """Check the fields of a changed test and give its command, without saving it."""
        check_fields(
            body, self._context, principal, self._saved_tests.visible(principal, test_id).value
        )
        return self._command(body)

    def messages(self, principal: Principal, test_id: str) -> Response:
        """Download a test's messages and images, as the dataset that its command reads."""
        test = self._saved_tests.visible(principal, test_id).value
        if not test.messages:
            raise NotFound("This test has no messages.")
        headers = {"content-disposition": f'attachment; filename="{MESSAGES_FILE}"'}
        return Response(messages_file(test, self._upload_store), 200, headers, "application/jsonl")

    def _command(self, test: Test) -> Command:
        return command_for(test, self._targets.get(test.target), self._context)


def _saved(stored: StoredDocument[Test]) -> SavedTest:
    return SavedTest(
        id=stored.id,
        owner_id=stored.owner_id,
        created_at=stored.created_at,
        updated_at=stored.updated_at,
        **msgspec.structs.asdict(stored.value),
    )
