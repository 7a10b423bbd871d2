"""Asks a server which model it has."""

import contextlib

import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.advice import explain
from tokenrig.loadtest.dialer import Dialer
from tokenrig.loadtest.refusals import Trial
from tokenrig.loadtest.reply import Failed, refusal
from tokenrig.loadtest.sender import Sender
from tokenrig.loadtest.target import Target
from tokenrig.wire.urls import MODELS


class _Model(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Model]


async def only_model(target: Target, dialer: Dialer) -> str:
    with contextlib.closing(Sender(dialer, Trial(), lambda exchange: None)) as sender:
        exchange = await sender.send(target.models_request())
    url = target.address.shown(MODELS)
    failure = refusal(exchange)
    if failure is None and exchange.fault:
        failure = Failed(exchange.fault.cause, exchange.fault.detail)
    if failure:
        raise TokenrigError(f"Cannot list the models at {url}. {explain(failure, target.secrets)}")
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
    listed = target.secrets.quote(", ".join(names))
    raise InvalidInput(f"The server has {len(names)} models. Choose one with --model: {listed}")
