"""From a saved test to what `bench` would be given."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenrig.console.context import Site
from tokenrig.console.saved_tests.document import Message, Test
from tokenrig.console.saved_tests.field_labels import on_its_field
from tokenrig.console.targets.target import KEY_VARIABLE, Access
from tokenrig.console.targets.target_store import PREFIX as SERVED
from tokenrig.console.targets.target_store import TargetStore
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.options import Options, read_options
from tokenrig.loadtest.plan import Plan, make_plan
from tokenrig.loadtest.result import Settings

MESSAGES_FILE = "messages.jsonl"


class Launch(msgspec.Struct, frozen=True):
    """For `make_plan(options, environment, Path(folder))`. It holds secrets in clear."""

    options: Options
    environment: dict[str, str]
    # The options name their files as they were uploaded. This is where they are.
    folder: str


def prepare_launch(test: Test, site: Site, folder: Path) -> Launch:
    """Blocks while it writes the test's files into `folder`, which must exist."""
    plan, access = plan_test(test, site)
    write_files(test, UploadStore(site), folder)
    return Launch(plan.options, access.environment(), str(folder))


def planned_settings(test: Test, site: Site) -> Settings:
    """Checks all that needs no file. Blocks briefly, and the result is fit to store."""
    plan, _ = plan_test(test, site)
    hide, settings = plan.secrets.hide_in_fields, plan.settings
    return replace(settings, prompt=hide(settings.prompt), extra=hide(settings.extra))


def plan_test(test: Test, site: Site, folder: Path | None = None) -> tuple[Plan, Access]:
    with on_its_field("target"):
        access = TargetStore(site).open(test.target)
    files = file_names(test, UploadStore(site))
    with on_its_field("target", files="messages" if test.messages else None):
        options = bench_options(test, access, files, cluster_for(test, site))
        return make_plan(options, access.environment(), folder), access


def cluster_for(test: Test, site: Site) -> str | None:
    """This server's own models are reached over its loopback, which other nodes don't share."""
    return None if test.target.startswith(SERVED) else site.setup.ray_address


def file_names(test: Test, upload_store: UploadStore) -> dict[str, str]:
    """By option. Messages are a dataset of one row."""
    names = {"dataset": MESSAGES_FILE} if test.messages else {}
    for field, upload_id in test.uploads():
        with on_its_field(field):
            upload = upload_store.get(upload_id)
        if upload.kind != (kind := "image" if field == "messages" else field):
            raise InvalidInput(f"{upload.name} is no {kind}. Upload it as one.", param=field)
        if kind != "image":
            names[field] = upload.name
    return names


def bench_options(
    test: Test, access: Access, files: Mapping[str, str], ray: str | None = None
) -> Options:
    target, own = access.target, msgspec.to_builtins(test.options)
    endpoint = test.options.endpoint or target.endpoint
    if target.served and endpoint != "chat":
        own["endpoint"] = endpoint
    of_the_target = {
        "url": access.url,
        "model": target.model,
        "header": access.headers or None,
        "api_key_env": KEY_VARIABLE if access.key else None,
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
