"""Sources as people are shown them. A URL's query or password may be a key, so it goes into no output."""

import re
from urllib.parse import unquote

_SCHEME = r"\b[a-z][a-z0-9]+:/+"  # A `Path` leaves one slash of the two.
_END = r"""(?=[.,:;'")\]]*(?:\s|$))"""  # A sentence keeps its punctuation.
_ENCODED_URL = re.compile(rf"/vsicurl\?(?:\S*&)?url=([^&\s]+?)(?:&\S*?)?{_END}")
_CREDENTIALS = re.compile(rf"({_SCHEME})(?:[^\s/?]*|[^\s/?:]*:(?![\d/]*[/?])[^\s?]*?[^\s/?]*)@", re.IGNORECASE)
_QUERY = re.compile(
    rf"""
    (?: ({_SCHEME}[^\s?\#]*) [?\#] | \?(?=[\w.%-]+=) )  # GDAL also prints a file's name and query without the host.
    (?: \S*\ (?=\S*&\S*=) )*                            # A value may hold spaces that were never escaped.
    \S*? {_END}
    """,
    re.IGNORECASE | re.VERBOSE,
)


def redacted(text: object) -> str:
    """A source's name, or a message that holds some, with no URL's user, password, query or fragment.

    >>> redacted("https://me:secret@example.org/a.tif?sig=secret, band 1: no such block.")
    'https://example.org/a.tif, band 1: no such block.'
    """
    decoded = _ENCODED_URL.sub(lambda match: f"/vsicurl/{unquote(match[1])}", str(text))
    return _QUERY.sub(r"\1", _CREDENTIALS.sub(r"\1", decoded))
