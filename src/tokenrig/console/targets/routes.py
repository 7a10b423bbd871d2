"""`/api/targets`, and the pages of targets."""

from collections import Counter

import msgspec
from starlette.concurrency import run_in_threadpool

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.saved_tests.field_labels import errors_on_field
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.console.targets.connection_test import (
    ConnectionTestResult,
    plan_connection_test,
    try_once,
)
from tokenrig.console.targets.form import Secret, TargetForm
from tokenrig.console.targets.target import Target, TargetWithSecrets
from tokenrig.console.targets.target_store import TargetStore


class TargetList(msgspec.Struct, frozen=True):
    data: list[Target]


class ChangedTarget(Target, frozen=True, kw_only=True):
    # The secrets that were forgotten because the URL's origin changed.
    dropped: list[Secret]


class DeletedTarget(msgspec.Struct, frozen=True):
    id: str
    # They can't run until they are given another target.
    tests_left_without: int


class ConnectionTestForm(TargetForm, frozen=True, kw_only=True):
    # The saved target that is being edited, whose secrets fill in those that were left out.
    id: str | None = None


class _Notice(RequestSchema, frozen=True):
    dropped: list[Secret] = []


class TargetRoutes:
    def __init__(self, context: ConsoleContext) -> None:
        self._target_store, self._saved_tests = TargetStore(context), SavedTestStore(context)

    def routes(self) -> list[Route]:
        one = "/api/targets/{target_id}"
        return [
            Route("GET", "/console/targets", self.list_page, "user"),
            Route("GET", "/console/targets/new", self.new_page),
            Route("GET", "/console/targets/{target_id}", self.edit_page),
            Route("GET", "/api/targets", self.list_targets, "user"),
            Route("POST", "/api/targets", self.add_target),
            Route("POST", "/api/targets/try", self.try_unsaved),
            Route("GET", one, self.show_target, "user"),
            Route("PUT", one, self.change_target),
            Route("DELETE", one, self.delete_target),
            Route("POST", f"{one}/try", self.try_target, "user"),
        ]

    def list_page(self, principal: Principal, query: _Notice) -> Page:
        variables = {"targets": self._target_store.all(), "uses": self._uses(principal)}
        return Page("targets/list.html", variables | {"dropped": query.dropped})

    def new_page(self) -> Page:
        return Page("targets/form.html", {"target": None})

    def edit_page(self, target_id: str) -> Page:
        return Page("targets/form.html", {"target": self._target_store.get_added(target_id)})

    def list_targets(self) -> TargetList:
        """List the served models and the added targets, without their secrets."""
        return TargetList(self._target_store.all())

    def show_target(self, target_id: str) -> Target:
        """Show a target, without its secrets."""
        return self._target_store.get(target_id)

    def add_target(self, body: TargetForm) -> Target:
        """Add a target. Its key, its headers and its URL's query are encrypted."""
        return self._target_store.save(self._target_store.preview(body, None)[0], None)

    def change_target(self, target_id: str, body: TargetForm) -> ChangedTarget:
        """Replace a target. Secrets that are left out stay, unless the URL's origin changes."""
        resolved, dropped = self._target_store.preview(body, target_id)
        saved = self._target_store.save(resolved, target_id)
        return ChangedTarget(**msgspec.structs.asdict(saved), dropped=dropped)

    def delete_target(self, principal: Principal, target_id: str) -> DeletedTarget:
        """Delete a target. Tests that use it, and their runs, are kept."""
        self._target_store.remove(target_id)
        return DeletedTarget(target_id, self._uses(principal)[target_id])

    async def try_target(self, target_id: str) -> ConnectionTestResult:
        """Send one small request to a target, and give the reply or the cause."""
        return await _try(await run_in_threadpool(self._target_store.open, target_id))

    async def try_unsaved(self, body: ConnectionTestForm) -> ConnectionTestResult:
        """Try a target, or a change of one, without saving it."""
        resolved, _ = await run_in_threadpool(self._target_store.preview, body, body.id)
        return await _try(resolved)

    def _uses(self, principal: Principal) -> Counter[str]:
        return Counter(stored.value.target for stored in self._saved_tests.all(principal))


async def _try(resolved: TargetWithSecrets) -> ConnectionTestResult:
    with errors_on_field("url"):
        plan = await run_in_threadpool(plan_connection_test, resolved)
    return await try_once(plan)
