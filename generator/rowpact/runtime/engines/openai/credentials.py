"""The secret headers of a model's calls, and keeping them out of whatever a server says back."""

import base64
import html
import re
import threading
from collections.abc import Callable
from urllib.parse import unquote

from ...core.engine import RunStopped

# Servers quote parts of a key too, so every run of this many of its characters is masked.
PART_LENGTH = 8
# A shorter key is a placeholder such as "x", and masking it would only garble the message.
SHORTEST_MASKED = 4
# A shorter key may be a word such as "not-needed", which an answer can hold by chance.
SHORTEST_UNIQUE = 16
MASK = "[secret]"
BACKSLASH_ESCAPE = re.compile(r"\\+(?:u00([0-9a-fA-F]{2})|x([0-9a-fA-F]{2}))?")
HTML_ESCAPE = re.compile(r"&#?\w{1,10};")  # html.unescape raises on a number of 5,000 digits.


class Credentials:
    """`read` gives the secret headers by name. It is called again when a server refuses them."""

    def __init__(self, read: Callable[[], dict[str, str]] = dict) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._secrets: frozenset[str] = frozenset()
        self._parts: frozenset[str] = frozenset()
        self.headers = self._remembered(read())

    def renew(self, refused: dict[str, str]) -> bool:
        """Whether there are newer headers to try, as after a token has expired."""
        with self._lock:
            if self.headers is refused:
                self.headers = self._remembered(self._read())
            return self.headers != refused

    def are_quoted_in(self, answer: str) -> bool:
        unique = [secret for secret in self._secrets if len(secret) >= SHORTEST_UNIQUE]
        return any(secret in answer or secret in _unescaped(answer) for secret in unique)

    def masked(self, text: str) -> str:
        """The text without any secret, however it is escaped."""
        plain = _unescaped(text)
        hidden = [False] * len(plain)
        for length in {len(part) for part in self._parts}:
            for start in range(len(plain) - length + 1):
                if plain[start : start + length].lower() in self._parts:
                    hidden[start : start + length] = [True] * length
        if not any(hidden):
            return text
        blanked = "".join("\0" if hide else c for c, hide in zip(plain, hidden, strict=True))
        return re.sub("\0+", MASK, blanked)

    def _remembered(self, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise RunStopped(
                    f"the secret for the {name} header holds a character that no key has"
                )
            secret = value.removeprefix("Bearer ").removeprefix("Basic ")
            if len(secret) >= SHORTEST_MASKED:
                self._secrets |= {_unescaped(secret)}
                self._parts |= _parts(secret)
        return headers


def _parts(secret: str) -> set[str]:
    # Base64 spells a text in three ways, by where in a longer text it starts.
    encoded = [base64.b64encode(secret[start:].encode()).decode() for start in range(3)]
    spellings = [_unescaped(secret), secret.encode().hex(), *encoded]
    length = min(PART_LENGTH, len(_unescaped(secret)) or 1)
    return {
        spelling[start : start + length].lower()
        for spelling in spellings
        for start in range(len(spelling) - length + 1)
    }


def _unescaped(text: str) -> str:
    """Undo the escapes of JSON, URLs and HTML. Proxies wrap one in another."""
    for _ in range(3):
        text = unquote(BACKSLASH_ESCAPE.sub(_escaped_character, text))
        text = HTML_ESCAPE.sub(lambda escape: html.unescape(escape[0]), text)
    return text


def _escaped_character(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    return chr(int(code, 16)) if code else ""
