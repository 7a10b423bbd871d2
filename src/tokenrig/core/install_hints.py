"""How to add an extra to this installation. tokenrig is on no index, so its name won't do."""

import json
import re


def install_line(extra: str) -> str:
    in_checkout = f'pip install ".[{extra}]"'
    if (origin := _origin()) is None:
        return f"In the tokenrig checkout, run: {in_checkout}"
    return f'Run: pip install "tokenrig[{extra}] @ {origin}" (or in a checkout: {in_checkout})'


def _origin() -> str | None:
    """The commit or the wheel that the installer recorded, as PEP 610 has it."""
    from importlib import metadata

    try:
        record = json.loads(metadata.distribution("tokenrig").read_text("direct_url.json") or "")
        # A login may be a token, and these messages reach logs and clients.
        url = re.sub(r"^(https?://)[^/]*@", r"\1", record["url"])
        if vcs := record.get("vcs_info"):
            return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        return None
    return url if "archive_info" in record else None
