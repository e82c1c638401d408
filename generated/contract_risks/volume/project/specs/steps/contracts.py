"""Tidy the text of a contract before it is cut into pieces."""

import re

PAGE_FOOTER = re.compile(r"^Page \d+ of \d+$\n?", re.MULTILINE)


def without_footers(row):
    return {"body": PAGE_FOOTER.sub("", row["text"])}
