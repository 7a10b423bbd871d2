"""What an agent asks of every model, and this one goes without. Each kind is logged once."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from tokenrig.core.errors import OF_THE_REQUEST, TokenrigError
from tokenrig.core.requests import Generation
from tokenrig.protocol.options import SampledBody

log = logging.getLogger("tokenrig")

T = TypeVar("T")


class Concessions:
    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    async def attempt(
        self,
        work: Callable[[Generation], Awaitable[T]],
        model: str,
        body: SampledBody,
        request: Generation,
    ) -> T:
        """Only the model can tell which of the body's preferences it has no switch for."""
        conceded = body.left_out()
        while True:
            try:
                result = await work(request)
                break
            except TokenrigError as error:
                said = f"{error.param} {error.message}" if error.status in OF_THE_REQUEST else ""
                asked = (name for name in body.preferences if getattr(request, name) is not None)
                if (refused := next((name for name in asked if name in said), None)) is None:
                    body.translate(error)
                    raise
                request = msgspec.structs.replace(request, **{refused: None})
                conceded = [*conceded, f"the {refused.replace('_', ' ')}"]
        for what in conceded:
            if (model, what) not in self._logged:
                self._logged.add((model, what))
                log.warning("%s answers without %s that requests ask for.", model, what)
        return result
