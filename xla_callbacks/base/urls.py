"""Telling URLs from paths, and keeping their credentials out of what is shown or stored."""

import os
import re
from urllib.parse import unquote

from xla_callbacks.base.secrets import BEFORE_LOGIN, MASK, masked

_LOCAL = "file://"
_URL = re.compile(r"[A-Za-z][\w+.-]*(://|::)")
_PROTOCOL = re.compile(r"(?:^|(?<=::))[A-Za-z][\w+.-]*(?=://|::|$)")
# A password may hold slashes, as AWS's keys do.
_USER = re.compile(rf"{BEFORE_LOGIN}([^/:]*:(?!/).*|[^/]*)@", re.DOTALL)
_QUERY = re.compile(r"\?(.*)", re.DOTALL)
# Up to the query or the next link of a chain. A password may hold a "?", and an IPv6 host "::".
_OUTERMOST = re.compile(r".*?://(?:(?:(?!://)[^/])*@)?(?:\[[^]]*]|(?!::)[^?])*", re.DOTALL)


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def is_remote(url: str) -> bool:
    return is_url(url) and not url.startswith(_LOCAL)


def local_path(location: str) -> str:
    """Of a location that is not remote."""
    return os.path.expanduser(location.removeprefix(_LOCAL))


def protocols(url: str) -> list[str]:
    """Outermost first: fsspec chains them, as in simplecache::s3://bucket."""
    return _PROTOCOL.findall(url)


def joined(folder: str, relative: str) -> str:
    """What lies below `folder`. A query stays last, and in a chain it is the outermost path that grows."""
    if not is_remote(folder):
        return os.path.join(folder, relative)
    outermost = _OUTERMOST.match(folder)
    end = outermost.end() if outermost else len(folder)
    head = folder[:end]
    return f"{head}{'' if head.endswith('/') else '/'}{relative}{folder[end:]}"


def redacted(url: str) -> str:
    """`url` without the user, password and query, any of which can be a credential."""
    if not is_remote(url):
        return url
    return _QUERY.sub("", _USER.sub(f"://{MASK}@", url))


def reason(error: BaseException, url: str) -> str:
    """What went wrong with `url`, in a line. Storage clients like to quote credentials, so those are taken out."""
    text = (isinstance(error, OSError) and error.strerror) or f"{type(error).__name__}: {error}"
    text = str(text).replace(url, redacted(url))
    for secret in sorted(_secrets(url), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    return masked(text).partition("\n")[0][:300]


def _secrets(url: str) -> set[str]:
    if not is_remote(url):
        return set()
    found = _USER.findall(url) + _QUERY.findall(url)
    pieces = {piece for text in found for piece in (*re.split("[:&]", text), *re.split("[:&=/@]", text)) if piece}
    return pieces | {unquote(piece) for piece in pieces}
