"""Says how to install an extra. tokenrig is on no package index, so its name is not enough."""

import json
import re


def install_line(extra: str) -> str:
    in_checkout = f'pip install ".[{extra}]"'
    if (origin := _origin()) is None:
        return f"In the tokenrig checkout, run: {in_checkout}"
    return f'Run: pip install "tokenrig[{extra}] @ {origin}" (or in a checkout: {in_checkout})'


def _origin() -> str | None:
    """Returns the URL of the commit or wheel that was installed, from its PEP 610 record."""
    from importlib import metadata

    try:
        record = json.loads(metadata.distribution("tokenrig").read_text("direct_url.json") or "")
        # Credentials are removed from the URL, because these messages reach logs and clients.
        url = re.sub(r"^(https?://)[^/]*@", r"\1", record["url"])
        if vcs := record.get("vcs_info"):
            return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        return None
    return url if "archive_info" in record else None
