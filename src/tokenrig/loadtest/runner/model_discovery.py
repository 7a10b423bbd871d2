"""Finds which model to test when --model is not given."""

import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.failure_remedies import explain
from tokenrig.loadtest.recording.reply_reader import Failed, refusal
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.urls import MODELS, ApiAddress


class _Model(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Model]


def deployment(address: ApiAddress) -> str | None:
    """The deployment in an Azure URL. Such a URL names its model, and has no list of models."""
    _, found, name = address.base.rpartition("/openai/deployments/")
    return name if found and name else None


def only_model(exchange: Exchange, address: ApiAddress, secrets: Secrets) -> str:
    url = address.shown(MODELS)
    failure = refusal(exchange)
    if failure is None and exchange.fault:
        failure = Failed(exchange.fault.cause, exchange.fault.detail)
    if failure:
        why = explain(Failed(failure.cause, secrets.quote(failure.detail)))
        raise TokenrigError(f"Cannot list the models at {url}. {why}")
    try:
        listing = msgspec.json.decode(exchange.body, type=_Listing)
    except (ValueError, RecursionError):
        raise TokenrigError(
            f"{url} is not a list of models. Check the URL, or give --model."
        ) from None
    names = list(dict.fromkeys(model.id for model in listing.data))
    if len(names) == 1:
        return names[0]
    if not names:
        raise InvalidInput(f"{url} lists no model. Load one, or give --model.")
    listed = secrets.quote(", ".join(names))
    raise InvalidInput(f"The server has {len(names)} models. Choose one with --model: {listed}")
