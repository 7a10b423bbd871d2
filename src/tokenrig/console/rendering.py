"""Renders pages. The report's templates and filters are there to be used in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from starlette.responses import Response

from tokenrig.console.context_person import Person
from tokenrig.console.rendering_assets import asset_url
from tokenrig.loadtest.report.page.environment import template_environment


@dataclass(frozen=True)
class Page:
    # Under templates/.
    template: str
    context: Mapping[str, object] = field(default_factory=dict)
    status: int = 200


class Renderer:
    def __init__(self) -> None:
        environment = self._environment = template_environment(Path(__file__).parent / "templates")
        environment.auto_reload = False
        environment.globals["asset"] = asset_url
        environment.filters.update(plain=msgspec.to_builtins, stamp=_stamp)

    def render(self, page: Page, person: Person | None, path: str) -> Response:
        template = self._environment.get_template(page.template)
        text = template.render(page.context, person=person, path=path)
        return Response(text.encode(errors="replace"), page.status, media_type="text/html")


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
