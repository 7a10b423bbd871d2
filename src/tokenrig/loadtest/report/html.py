"""A run as one HTML page that fetches nothing."""

import base64
import hashlib
import re

import msgspec

from tokenrig.loadtest.history import History
from tokenrig.loadtest.metrics.compare import compare
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.report.page.environment import TEMPLATES, plotly_path, template_environment
from tokenrig.loadtest.report.page.levels import causes, level_view
from tokenrig.loadtest.report.page.trends import trend_charts, ttft_parts_chart
from tokenrig.loadtest.result import Result


def render_report(history: History, result: Result, baseline: Result | None = None) -> str:
    """Write the page as UTF-8, unchanged: its security policy allows its scripts by their hash."""
    scripts = [_plotly(), _asset("charts.js"), _asset("report.js")]
    comparison = baseline and compare(history, baseline, result)
    baseline_levels = (
        {pair.b_level: pair.a_level for pair in comparison.levels} if comparison else {}
    )
    digests, views = Digests(history.database, history.records), []
    for index in range(len(result.levels)):
        before = None
        if baseline and index in baseline_levels:
            before = digests.samples(baseline, baseline_levels[index])
        incidents, samples = digests.incidents(result, index), digests.samples(result, index)
        views.append(level_view(result, index, incidents, samples, before))
    trends, ttft_parts = trend_charts(result, baseline), ttft_parts_chart(result)
    charts = [*trends, *filter(None, [ttft_parts])]
    charts += [chart for view in views for chart in (*view.histograms, *view.timelines)]
    page = template_environment().get_template("report.html")
    return page.render(
        result=result,
        baseline=baseline,
        comparison=comparison,
        views=views,
        causes=causes(views),
        trends=trends,
        ttft_parts=ttft_parts,
        charts=msgspec.to_builtins(charts),
        style=_asset("parts.css") + _asset("report.css"),
        scripts=scripts,
        policy=_policy(scripts),
    )


def _asset(name: str) -> str:
    return (TEMPLATES / name).read_text("utf-8")


def _plotly() -> str:
    # In a script's strings, these would still end the element or keep it from ending.
    return re.sub(r"(?i)<(?=/script|!--)", r"\\x3c", plotly_path().read_text("utf-8"))


def _policy(scripts: list[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()) for script in scripts)
    allowed = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    # plotly writes styles of its own as it draws.
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
