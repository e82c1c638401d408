"""Where this copy of rowpact came from. It is on no package index."""

import json
import re
from importlib.metadata import distributions
from pathlib import Path


def requirement(*extras: str) -> str:
    """A pip requirement that installs this same copy, with the given extras."""
    name = f"rowpact[{','.join(extras)}]" if extras else "rowpact"
    # A checkout's own egg-info may come first, and records no origin.
    records = (found.read_text("direct_url.json") for found in distributions(name="rowpact"))
    origin = json.loads(next(filter(None, records), "{}"))
    # Never a bare name: on an index that would be somebody else's package.
    url = origin.get("url") or Path("path/to/rowpact").absolute().as_uri()
    url = re.sub(r"^(https?://)[^/@]*@", r"\1", url)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {url}"
