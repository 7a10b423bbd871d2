"""Turns a saved test into the options, the environment and the files that `bench` takes."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenrig.console.context import ConsoleContext
from tokenrig.console.saved_tests.document import Message, Test
from tokenrig.console.saved_tests.field_labels import errors_on_field
from tokenrig.console.targets.target import KEY_VARIABLE, TargetWithSecrets
from tokenrig.console.targets.target_store import PREFIX as SERVED
from tokenrig.console.targets.target_store import TargetStore
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.options import Options, read_options
from tokenrig.loadtest.plan import Plan, make_plan
from tokenrig.loadtest.result import Settings

MESSAGES_FILE = "messages.jsonl"


class Launch(msgspec.Struct, frozen=True):
    """The arguments of `make_plan`. It holds unencrypted secrets."""

    options: Options
    environment: dict[str, str]
    # The folder of the files, which the options refer to by their uploaded names.
    folder: str


def prepare_launch(test: Test, context: ConsoleContext, folder: Path) -> Launch:
    """Blocks while it writes the test's files into `folder`, which must exist."""
    plan, resolved = plan_test(test, context)
    write_files(test, UploadStore(context), folder)
    return Launch(plan.options, resolved.environment(), str(folder))


def planned_settings(test: Test, context: ConsoleContext) -> Settings:
    """Validates the test without reading its files, and returns settings with secrets redacted."""
    plan, _ = plan_test(test, context)
    hide, settings = plan.secrets.hide_in_fields, plan.settings
    return replace(settings, prompt=hide(settings.prompt), extra=hide(settings.extra))


def plan_test(
    test: Test, context: ConsoleContext, folder: Path | None = None
) -> tuple[Plan, TargetWithSecrets]:
    with errors_on_field("target"):
        resolved = TargetStore(context).open(test.target)
    files = file_names(test, UploadStore(context))
    with errors_on_field("target", files="messages" if test.messages else None):
        options = bench_options(test, resolved, files, cluster_for(test, context))
        return make_plan(options, resolved.environment(), folder), resolved


def cluster_for(test: Test, context: ConsoleContext) -> str | None:
    """Returns the Ray cluster to send from. Other nodes can't reach this server's loopback."""
    return None if test.target.startswith(SERVED) else context.setup.ray_address


def file_names(test: Test, upload_store: UploadStore) -> dict[str, str]:
    """Returns the file name for each option. A test's messages become a dataset of one row."""
    names = {"dataset": MESSAGES_FILE} if test.messages else {}
    for field, upload_id in test.uploads():
        with errors_on_field(field):
            upload = upload_store.get(upload_id)
        if upload.kind != (kind := "image" if field == "messages" else field):
            raise InvalidInput(f"{upload.name} is no {kind}. Upload it as one.", param=field)
        if kind != "image":
            names[field] = upload.name
    return names


def bench_options(
    test: Test, resolved: TargetWithSecrets, files: Mapping[str, str], ray: str | None = None
) -> Options:
    target, own = resolved.target, msgspec.to_builtins(test.options)
    endpoint = test.options.endpoint or target.endpoint
    if target.served and endpoint != "chat":
        own["endpoint"] = endpoint
    of_the_target = {
        "url": resolved.url,
        "model": target.model,
        "header": resolved.headers or None,
        "api_key_env": KEY_VARIABLE if resolved.key else None,
        "ca_file": target.ca_file,
        "reasoning_model": target.reasoning_model and endpoint in ("chat", "responses"),
    }
    return read_options({**own, **files, **of_the_target, "name": test.name, "ray": ray})


def write_files(test: Test, upload_store: UploadStore, folder: Path) -> None:
    if test.messages:
        (folder / MESSAGES_FILE).write_bytes(messages_file(test, upload_store))
    for upload_id in filter(None, (test.dataset, test.trace)):
        upload_store.write_out(upload_id, folder)


def messages_file(test: Test, upload_store: UploadStore) -> bytes:
    messages = [{"role": m.role, "content": _content(m, upload_store)} for m in test.messages]
    return msgspec.json.encode({"messages": messages}) + b"\n"


def _content(message: Message, upload_store: UploadStore) -> str | list[dict[str, Any]]:
    if not message.images:
        return message.text
    parts: list[dict[str, Any]] = [{"type": "text", "text": message.text}] if message.text else []
    for image in message.images:
        data = base64.b64encode(b"".join(upload_store.content(image.upload))).decode()
        url = f"data:{upload_store.get(image.upload).media_type};base64,{data}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts
