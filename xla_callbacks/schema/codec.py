"""Between the schema's types and JSON."""

import json
from typing import Any, TypeVar

import msgspec

Document = TypeVar("Document", bound=msgspec.Struct)


def encoded(document: msgspec.Struct) -> bytes:
    """One line of strict JSON. A number that is not finite becomes null."""
    return msgspec.json.encode(document) + b"\n"


def parsed(content: bytes) -> Any:
    """Plain values, however an editor or a shell has encoded the text. Raises ValueError."""
    return json.loads(content, parse_constant=lambda _: None)


def checked(values: Any, kind: type[Document]) -> Document:
    """Plain values as a document. Unknown keys are ignored. Raises ValueError, which names the key that is wrong."""
    return msgspec.convert(values, kind, str_keys=True)


def as_dict(document: msgspec.Struct) -> dict[str, Any]:
    """What `json.load` would give for it: the form in which users get a document."""
    return msgspec.json.decode(msgspec.json.encode(document))
