"""`/api/targets`, and the pages of targets."""

from collections import Counter

import msgspec
from starlette.concurrency import run_in_threadpool

from tokenrig.console.context import Person, Site
from tokenrig.console.rendering import Page
from tokenrig.console.route import Route, Shape
from tokenrig.console.saved_tests.field_labels import on_its_field
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.console.targets.connection_test import Trial, plan_trial, try_once
from tokenrig.console.targets.form import Secret, TargetDraft
from tokenrig.console.targets.target import Access, Target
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


class TargetTrialDraft(TargetDraft, frozen=True, kw_only=True):
    # The saved target that this is a change of, for its secrets.
    id: str | None = None


class _Notice(Shape, frozen=True):
    dropped: list[Secret] = []


class TargetRoutes:
    def __init__(self, site: Site) -> None:
        self._target_store, self._catalog = TargetStore(site), SavedTestStore(site)

    def routes(self) -> list[Route]:
        one = "/api/targets/{target_id}"
        return [
            Route("GET", "/console/targets", self.list_page, "user"),
            Route("GET", "/console/targets/new", self.new_page),
            Route("GET", "/console/targets/{target_id}", self.edit_page),
            Route("GET", "/api/targets", self.list_targets, "user"),
            Route("POST", "/api/targets", self.add_target),
            Route("POST", "/api/targets/try", self.try_draft),
            Route("GET", one, self.show_target, "user"),
            Route("PUT", one, self.change_target),
            Route("DELETE", one, self.delete_target),
            Route("POST", f"{one}/try", self.try_target, "user"),
        ]

    def list_page(self, person: Person, query: _Notice) -> Page:
        context = {"targets": self._target_store.all(), "uses": self._uses(person)}
        return Page("targets/list.html", context | {"dropped": query.dropped})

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

    def add_target(self, body: TargetDraft) -> Target:
        """Add a target. Its key, its headers and its URL's query are encrypted."""
        return self._target_store.save(self._target_store.preview(body, None)[0], None)

    def change_target(self, target_id: str, body: TargetDraft) -> ChangedTarget:
        """Replace a target. Secrets that are left out stay, unless the URL's origin changes."""
        access, dropped = self._target_store.preview(body, target_id)
        saved = self._target_store.save(access, target_id)
        return ChangedTarget(**msgspec.structs.asdict(saved), dropped=dropped)

    def delete_target(self, person: Person, target_id: str) -> DeletedTarget:
        """Delete a target. Tests that use it, and their runs, are kept."""
        self._target_store.remove(target_id)
        return DeletedTarget(target_id, self._uses(person)[target_id])

    async def try_target(self, target_id: str) -> Trial:
        """Send one small request to a target, and give the reply or the cause."""
        return await _try(await run_in_threadpool(self._target_store.open, target_id))

    async def try_draft(self, body: TargetTrialDraft) -> Trial:
        """Try a target, or a change of one, without saving it."""
        access, _ = await run_in_threadpool(self._target_store.preview, body, body.id)
        return await _try(access)

    def _uses(self, person: Person) -> Counter[str]:
        return Counter(kept.value.target for kept in self._catalog.all(person))


async def _try(access: Access) -> Trial:
    with on_its_field("url"):
        plan = await run_in_threadpool(plan_trial, access)
    return await try_once(plan)
