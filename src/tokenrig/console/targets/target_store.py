"""All the targets: the served models, and those that admins added."""

import http.client
import os
import re
from collections.abc import Mapping
from contextlib import closing
from urllib.parse import quote, urlsplit

import msgspec

from tokenrig.console.context import ConsoleContext
from tokenrig.console.secret_store import SecretStore
from tokenrig.console.targets.form import (
    Secret,
    TargetForm,
    check_target,
    endpoint_of,
    read_form,
    same_origin,
)
from tokenrig.console.targets.target import StoredTarget, Target, TargetWithSecrets
from tokenrig.core.errors import Conflict, NotFound, Unavailable
from tokenrig.protocol.models import Model, ModelList
from tokenrig.server.console_messages import Setup
from tokenrig.server.keys import read_keys
from tokenrig.store import tables
from tokenrig.store.documents import DocumentStore

PREFIX = "served:"
# Guesses the task of a model that has not loaded yet. A test can override the endpoint.
_EMBEDS = re.compile(r"embed|minilm|mpnet|sentence-t|(?<![a-z0-9])(bge|gte|e5)(?![a-z0-9])", re.I)


def served_targets(setup: Setup) -> list[Target]:
    return [
        Target(
            id=PREFIX + quote(model.id).replace("~", "%7E").replace("/", "~").replace("%", "~~"),
            name=model.id,
            url=f"{setup.url}/v1",
            model=model.id,
            served=True,
            endpoint="embeddings" if _embeds(model) else "chat",
            has_key=bool(read_keys(os.environ)),
        )
        for model in _models(setup)
        if model.state not in ("pulling", "failed")
    ]


def _embeds(model: Model) -> bool:
    return model.task == "embed" if model.task else bool(_EMBEDS.search(model.id))


def _models(setup: Setup) -> list[Model]:
    """Uses a blocking client and the inference key, since a run's process calls this too."""
    headers = {"authorization": f"Bearer {setup.inference_key}"}
    try:
        with closing(http.client.HTTPConnection(urlsplit(setup.url).netloc, timeout=30)) as server:
            server.request("GET", "/v1/models", headers=headers)
            return msgspec.json.decode(server.getresponse().read(), type=ModelList).data
    except (OSError, http.client.HTTPException, msgspec.DecodeError):
        raise Unavailable("The server did not list its models. Try again in a moment.") from None


class TargetStore:
    def __init__(self, context: ConsoleContext) -> None:
        self._setup, self._secret_store = context.setup, SecretStore(context.home)
        self._documents = DocumentStore(context.database, tables.targets, StoredTarget)

    def all(self) -> list[Target]:
        added = (_shown(stored.id, stored.value) for stored in self._documents.all())
        return [*served_targets(self._setup), *sorted(added, key=lambda t: t.name.casefold())]

    def get(self, target_id: str) -> Target:
        if not target_id.startswith(PREFIX):
            return self.get_added(target_id)
        for target in served_targets(self._setup):
            if target.id == target_id:
                return target
        raise NotFound("This server does not serve that model. Choose another target.")

    def get_added(self, target_id: str) -> Target:
        return _shown(target_id, self._stored(target_id))

    def open(self, target_id: str) -> TargetWithSecrets:
        if target_id.startswith(PREFIX):
            return TargetWithSecrets(self.get(target_id), self._setup.inference_key)
        stored = self._stored(target_id)
        return self._with_secrets(
            TargetWithSecrets(_shown(target_id, stored)), stored.name, _sealed(stored)
        )

    def preview(
        self, form: TargetForm, target_id: str | None
    ) -> tuple[TargetWithSecrets, list[Secret]]:
        """Returns the target as it would be saved, and the secrets lost to a change of origin."""
        resolved = read_form(form)
        dropped: list[Secret] = []
        if target_id is not None:
            old = self._stored(target_id)
            left = {
                name: sealed
                for name, sealed in _sealed(old).items()
                if name not in form.remove and not getattr(resolved, name)
            }
            if same_origin(old.url, resolved.target.url):
                resolved = self._with_secrets(resolved, old.name, left)
            else:
                dropped = list(left)
        check_target(resolved)
        return resolved, dropped

    def save(self, resolved: TargetWithSecrets, target_id: str | None) -> Target:
        target, seal = resolved.target, self._secret_store.seal
        stored = StoredTarget(
            name=target.name,
            url=target.url,
            model=target.model,
            reasoning_model=target.reasoning_model,
            ca_file=target.ca_file,
            header_names=list(resolved.headers),
            key=resolved.key and seal(resolved.key),
            headers=seal(msgspec.json.encode(resolved.headers).decode())
            if resolved.headers
            else None,
            query=resolved.query and seal(resolved.query),
        )
        if target_id is None:
            return _shown(self._documents.add(stored, None).id, stored)
        self._documents.replace(target_id, stored)
        return _shown(target_id, stored)

    def remove(self, target_id: str) -> None:
        self._stored(target_id)
        self._documents.remove(target_id)

    def _stored(self, target_id: str) -> StoredTarget:
        if target_id.startswith(PREFIX):
            raise Conflict("This target is a served model. Change it on the Models page.")
        if stored := self._documents.get(target_id):
            return stored.value
        raise NotFound("There is no such target. It may have been deleted: choose another.")

    def _with_secrets(
        self, resolved: TargetWithSecrets, name: str, sealed: Mapping[Secret, str]
    ) -> TargetWithSecrets:
        clear = {
            secret: self._secret_store.open(text, f"A secret of the target '{name}' (its {secret})")
            for secret, text in sealed.items()
        }
        headers = msgspec.json.decode(clear["headers"]) if "headers" in clear else resolved.headers
        key, query = clear.get("key", resolved.key), clear.get("query", resolved.query)
        return TargetWithSecrets(resolved.target, key, headers, query)


def _sealed(stored: StoredTarget) -> dict[Secret, str]:
    secrets: dict[Secret, str | None] = {
        "key": stored.key,
        "headers": stored.headers,
        "query": stored.query,
    }
    return {name: sealed for name, sealed in secrets.items() if sealed}


def _shown(target_id: str, stored: StoredTarget) -> Target:
    return Target(
        id=target_id,
        name=stored.name,
        url=stored.url,
        model=stored.model,
        endpoint=endpoint_of(stored.url),
        reasoning_model=stored.reasoning_model,
        ca_file=stored.ca_file,
        has_key=stored.key is not None,
        has_secret_query=stored.query is not None,
        header_names=stored.header_names,
    )
