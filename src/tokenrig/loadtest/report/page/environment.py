"""The Jinja environment that the report and the console's pages share."""

import importlib.util
from pathlib import Path

import jinja2

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.capacity import summary_text as search_words
from tokenrig.loadtest.metrics import definitions
from tokenrig.loadtest.model_names import measured_model
from tokenrig.loadtest.report.page import facts, formatting
from tokenrig.loadtest.report.page.levels import in_reading_order
from tokenrig.loadtest.result import STATISTICS

TEMPLATES = Path(__file__).parent / "templates"


def template_environment(*more_folders: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*more_folders, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        facts=facts, shown_settings=facts.shown_settings, DASH=formatting.DASH
    )
    environment.globals.update(search_words=search_words, in_reading_order=in_reading_order)
    environment.globals.update(
        measured_model=measured_model, metrics=definitions, STATISTICS=STATISTICS
    )
    environment.filters.update(
        number=formatting.format_number,
        span=formatting.format_duration,
        moment=formatting.moment,
        clipped=formatting.clipped,
    )
    return environment


def plotly_path() -> Path:
    # Finding the package doesn't import it.
    package = importlib.util.find_spec("plotly")
    path = package and package.origin and Path(package.origin).parent / "package_data/plotly.min.js"
    if not path or not path.is_file():
        raise TokenrigError(
            "Charts need plotly's JavaScript, which is missing. "
            "Run: pip install --force-reinstall plotly"
        )
    return path
