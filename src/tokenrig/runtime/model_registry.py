"""The models that requests may name. Nothing outside it is ever loaded or downloaded."""

from collections.abc import Callable, Mapping

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, ModelNotFound
from tokenrig.core.validation import suggest


class ModelRegistry:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self.models: Mapping[str, ModelSettings] = dict(models)
        self._names = _names(models)
        self.is_being_pulled: Callable[[str], bool] = lambda name: False
        # A sole model at the start remains the default after others are added, so that clients
        # that name no model keep working.
        self._first = next(iter(models)) if len(models) == 1 else None
        for name, settings in models.items():
            for other in settings.fallback:
                if other not in self._names:
                    raise InvalidInput(
                        f"{name} has the fallback '{other}', which is not a configured model. "
                        + suggest(other, self._names)
                    )
                if self._names[other] == name:
                    raise InvalidInput(f"{name} is its own fallback. Name another model.")

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def put(self, name: str, settings: ModelSettings) -> None:
        """Adds or replaces. A model that is loaded keeps its old settings until it is unloaded."""
        models = {**self.models, name: settings}
        self._names, self.models = _names(models), models

    def remove(self, name: str) -> None:
        """Call this before unloading the model, so that no request can load it again."""
        self.models = {other: settings for other, settings in self.models.items() if other != name}
        self._names = _names(self.models)

    def settings(self, name: str) -> ModelSettings:
        return self.models[self.resolve(name)]

    def fallbacks(self, name: str) -> list[str]:
        """The model's own fallbacks. Those of a fallback are not followed."""
        return [self._names[other] for other in self.settings(name).fallback if other in self]

    def resolve(self, name: str | None) -> str:
        """The name under which the model is configured. A sole model need not be named."""
        if name in self._names:
            return self._names[name]
        if name is None and self._first is not None and self._first in self:
            return self._first
        if name is None and len(self.models) == 1:
            return next(iter(self.models))
        served = ", ".join(self.models) or "none (add one with `tokenrig models pull`)"
        if name is None:
            raise InvalidInput(f"Name a model. This server has: {served}.", param="model")
        if self.is_being_pulled(name):
            raise ModelNotFound(
                f"{name} is still being pulled. Its entry in /v1/models has the progress.",
                param="model",
            )
        raise ModelNotFound(
            f"The model '{name[:200]}' does not exist here. This server has: {served}.",
            param="model",
        )


def _names(models: Mapping[str, ModelSettings]) -> dict[str, str]:
    names = {name: name for name in models}
    for name, settings in models.items():
        for alias in settings.aliases:
            if names.setdefault(alias, name) != name:
                raise InvalidInput(
                    f"'{alias}' would mean both {names[alias]} and {name}. "
                    f"Take it out of the aliases of {name}."
                )
    return names
