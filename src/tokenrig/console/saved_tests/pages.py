"""The pages that list, show and edit saved tests."""

from collections.abc import Mapping
from contextlib import suppress

from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.queue.visible_runs import VisibleRuns
from tokenrig.console.rendering import Page
from tokenrig.console.route import RequestSchema, Route
from tokenrig.console.saved_tests.command import as_typed, command_for
from tokenrig.console.saved_tests.document import Test, TestOptions
from tokenrig.console.saved_tests.field_labels import LABELS
from tokenrig.console.saved_tests.launch import file_names, planned_settings
from tokenrig.console.saved_tests.test_store import SavedTestStore
from tokenrig.console.targets.target_store import TargetStore
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import InvalidInput, NotFound
from tokenrig.loadtest.workload.synthetic import DEFAULT_INPUT_TOKENS

_RUNS_SHOWN = 20
_TO_BEGIN_WITH = TestOptions(concurrency=4, requests_per_user=5)


def describe_load(test: Test) -> str:
    options = test.options
    if options.by:
        return f"A search for the most {'requests a second' if options.by == 'rate' else 'users'}"
    if test.trace:
        load = "A trace"
    elif options.rate is not None:
        load = f"{_counted(options.rate, 'request')} a second"
    else:
        load = _counted(options.concurrency or 1, "user")
    if options.requests_per_user:
        return f"{load} \N{MULTIPLICATION SIGN} {_counted(options.requests_per_user, 'request')}"
    if options.requests:
        return f"{load}, {_counted(options.requests, 'request')} in all"
    if options.duration:
        time = as_typed(options.duration)
        return f"{load} for {time}{'s' if time[-1].isdigit() else ''}"
    return load


def describe_prompts(test: Test, files: Mapping[str, str]) -> str:
    options = test.options
    if test.messages:
        return f"{_counted(len(test.messages), 'message')}, the same in every request"
    if options.prompt is not None:
        return "One prompt, the same in every request"
    if files and options.input_tokens is None:
        return f"From {next(iter(files.values()))}"
    return f"Random words, {options.input_tokens or DEFAULT_INPUT_TOKENS} tokens"


def _counted(levels: object, noun: str) -> str:
    text = ", ".join(level.strip() for level in as_typed(levels).split(","))
    return f"{text} {noun}{'' if text == '1' else 's'}"


class _Start(RequestSchema, frozen=True):
    target: str = ""


class SavedTestPages:
    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._saved_tests, self._visible_runs = (
            context,
            SavedTestStore(context),
            VisibleRuns(context),
        )
        self._targets, self._upload_store = TargetStore(context), UploadStore(context)

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/console/tests", self.list_page, "user"),
            Route("GET", "/console/tests/new", self.new_page, "user"),
            Route("GET", "/console/tests/{test_id}", self.one_page, "user"),
            Route("GET", "/console/tests/{test_id}/edit", self.edit_page, "user"),
        ]

    def list_page(self, principal: Principal) -> Page:
        targets = {target.id: target for target in self._targets.all()}
        rows = []
        for stored in self._saved_tests.all(principal):
            last, count = self._visible_runs.listing(principal, test_id=stored.id, limit=1)
            rows.append(
                {
                    "id": stored.id,
                    "test": stored.value,
                    "target": targets.get(stored.value.target),
                    "load": describe_load(stored.value),
                    "last": last[0].result if last else None,
                    "runs": count,
                }
            )
        return Page("saved_tests/list.html", {"rows": rows, "has_targets": bool(targets)})

    def new_page(self, query: _Start) -> Page:
        return self._form(None, Test(name="", target=query.target, options=_TO_BEGIN_WITH))

    def edit_page(self, principal: Principal, test_id: str) -> Page:
        return self._form(test_id, self._saved_tests.visible(principal, test_id).value)

    def one_page(self, principal: Principal, test_id: str) -> Page:
        test = self._saved_tests.visible(principal, test_id).value
        target = command = problem = None
        with suppress(NotFound):
            target = self._targets.get(test.target)
        try:
            planned_settings(test, self._context)
            command = target and command_for(test, target, self._context)
        except InvalidInput as error:
            problem = error.message
        runs, count = self._visible_runs.listing(principal, test_id=test_id, limit=_RUNS_SHOWN)
        webhooks = self._saved_tests.webhook_names()
        variables = {
            "id": test_id,
            "test": test,
            "target": target,
            "problem": problem,
            "command": command,
            "load": describe_load(test),
            "prompts": describe_prompts(test, file_names(test, self._upload_store)),
            "values": _values(test.options),
            "labels": LABELS,
            "webhooks": [webhooks[each] for each in test.webhooks if each in webhooks],
            "runs": [entry.result for entry in runs],
            "run_count": count,
        }
        return Page("saved_tests/test.html", variables)

    def _form(self, test_id: str | None, test: Test) -> Page:
        variables = {
            "id": test_id,
            "test": test,
            "values": _values(test.options),
            "labels": LABELS,
            "targets": self._targets.all(),
            "webhooks": self._saved_tests.webhook_names(),
            "files": file_names(test, self._upload_store),
        }
        return Page("saved_tests/form.html", variables)


def _values(options: TestOptions) -> dict[str, str | bool]:
    """Returns the options that are set, as the text that the form's fields show."""
    values: dict[str, str | bool] = {}
    for name in LABELS:
        value = getattr(options, name)
        if value is True:
            values[name] = True
        elif value is not None and value is not False:
            values[name] = "\n".join(value) if name == "slo" else as_typed(value)
    return values
