"""The models that requests may name. Nothing outside it is ever loaded or downloaded."""

from collections.abc import Mapping

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, ModelNotFound


class Catalogue:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self.models = dict(models)
        self._names = {name: name for name in models}
        for name, settings in models.items():
            for alias in settings.aliases:
                if self._names.setdefault(alias, name) != name:
                    raise InvalidInput(
                        f"'{alias}' would mean both {self._names[alias]} and {name}. "
                        f"Take it out of the aliases of {name}."
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def resolve(self, name: str | None) -> str:
        """The name under which the model is configured. A sole model need not be named."""
        if name is None and len(self.models) == 1:
            return next(iter(self.models))
        served = ", ".join(self.models) or "none (name one when starting the server)"
        if name is None:
            raise InvalidInput(f"Name a model. This server has: {served}.", param="model")
        if name not in self._names:
            raise ModelNotFound(
                f"The model '{name[:200]}' does not exist here. This server has: {served}.",
                param="model",
            )
        return self._names[name]
