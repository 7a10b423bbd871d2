"""Validates a test when it is saved: what a run would refuse, and what the user may not set."""

import dataclasses

import msgspec
from msgspec.structs import replace

from tokenrig.config.machine import usable_cores
from tokenrig.console.context import ConsoleContext, Principal
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.field_labels import errors_on_field
from tokenrig.console.saved_tests.launch import MESSAGES_FILE, cluster_for, plan_test, write_files
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import Forbidden, InvalidInput
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.workload.prompt_source import gather
from tokenrig.protocol.secrets import in_fields

# A request may have 16 MiB, and base64 adds a third.
MOST_IMAGE_BYTES = 11 * 2**20
# These go into each run's result document, and everyone's lists of runs read those whole.
_MOST_ENTRIES = 100
_MOST_TEXT_BYTES = 2**20


def check_fields(
    test: Test, context: ConsoleContext, principal: Principal, before: Test | None
) -> None:
    """Reads no files, so it is quick enough to run while the user types."""
    if not test.name.strip():
        raise InvalidInput("Give the test a name.", param="name")
    _check_permissions(test, context, principal, before)
    _check_messages(test)
    upload_store, image_bytes = UploadStore(context), 0
    for field, upload_id in test.uploads():
        with errors_on_field(field):
            upload = upload_store.visible(principal, upload_id).value
        image_bytes += upload.bytes if field == "messages" else 0
    if image_bytes > MOST_IMAGE_BYTES:
        raise InvalidInput(
            f"The images come to over {MOST_IMAGE_BYTES >> 20} MiB. Use fewer or smaller ones.",
            param="messages",
        )
    _check_size(plan_test(test, context)[0].settings)


def check_prompt_source(test: Test, context: ConsoleContext) -> None:
    """Reads the test's files as its run will, but without the tokenizer, which may need a
    download.
    """
    field = "messages" if test.messages else "trace" if test.trace else "dataset"
    with context.scratch() as scratch:
        files = scratch / "files"
        files.mkdir()
        plan, _ = plan_test(test, context, files)
        write_files(test, UploadStore(context), files)
        plan = dataclasses.replace(plan, settings=replace(plan.settings, tokenizer=None))
        with errors_on_field(field, files=field):
            try:
                gather(plan, scratch)
            except InvalidInput as error:
                if test.messages:
                    message = error.message.replace(f"{MESSAGES_FILE}, line 1", "Messages")
                    error.message = message.replace(MESSAGES_FILE, "“Messages”")
                elif error.message.startswith(f"{plan.settings.dataset or plan.settings.trace},"):
                    error.param = field
                raise


def _check_permissions(
    test: Test, context: ConsoleContext, principal: Principal, before: Test | None
) -> None:
    options = test.options
    if not principal.admin and options.tokenizer not in (None, before and before.options.tokenizer):
        raise Forbidden(
            "A tokenizer is read from the server's files or downloaded, so only an admin may "
            "choose one. Leave it out, or ask an admin to set it.",
            param="options.tokenizer",
        )
    if (options.processes or 0) > (cores := usable_cores()) and not cluster_for(test, context):
        raise InvalidInput(
            f"This server has {cores} cores. Ask for that many sender processes or fewer.",
            param="options.processes",
        )
    if any(in_fields(options.extra)):
        raise InvalidInput(
            "A field is named like a key, a token or a password, and a test is not encrypted. "
            "Put the secret in the target, or run this test from the command line.",
            param="options.extra",
        )
    for name in ("prompt", "encoding", "columns", "tokenizer"):
        if "\0" in "".join(getattr(options, name) or ""):
            raise InvalidInput("This holds a NUL character. Remove it.", param=f"options.{name}")


def _check_size(settings: Settings) -> None:
    for name in ("concurrency", "rate", "slo"):
        if len(getattr(settings, name) or ()) > _MOST_ENTRIES:
            raise InvalidInput(
                f"This lists over {_MOST_ENTRIES}. Split them among several tests.",
                param=f"options.{name}",
            )
    for name in ("prompt", "extra", "slo"):
        if len(msgspec.json.encode(getattr(settings, name))) > _MOST_TEXT_BYTES:
            raise InvalidInput(
                f"This is over {_MOST_TEXT_BYTES >> 20} MiB. Shorten it, or upload a dataset.",
                param=f"options.{name}",
            )


def _check_messages(test: Test) -> None:
    def refuse(problem: str) -> InvalidInput:
        return InvalidInput(problem, param="messages")

    if test.messages and (test.dataset or test.trace):
        raise refuse("Messages don't go with a dataset or a trace. Leave one out.")
    for number, message in enumerate(test.messages, 1):
        if not (message.text.strip() or message.images):
            raise refuse(f"Message {number} is empty. Write something, or remove it.")
        if message.images and message.role != "user":
            raise refuse(f"Message {number} has an image, which only a user's message may.")
    if test.messages and test.messages[-1].role != "user":
        raise refuse("The last message must be the user's, so that the model has one to answer.")
