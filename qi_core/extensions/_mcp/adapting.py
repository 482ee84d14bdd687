"""From a server's names, schemas and results to ones that every provider takes."""

import base64
import binascii
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from qi_core import ToolResult
from qi_core.errors import ConfigError

if TYPE_CHECKING:
    from mcp.types import CallToolResult

_SCHEMA_CHARS = 100_000


def safe_names(
    names: Iterable[str], room: int, *, unsafe: str = r"[^A-Za-z0-9_-]"
) -> dict[str, str]:
    """Give each a distinct name that does not depend on their order.

    One that had to change gets a hash too, if it would be too long or the same as another.
    """
    plain = {name: re.sub(unsafe, "_", name) for name in names}
    counts = Counter(plain.values())
    for name, safe in plain.items():
        if len(safe) > room or not safe.strip("_") or (safe != name and counts[safe] > 1):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            plain[name] = f"{safe[: room - 9].rstrip('_')}_{digest}".lstrip("_")
    return plain


def prefixes(servers: Iterable[str]) -> dict[str, str]:
    """A server's part has no `__` in it, so that it cannot pass for another's."""
    names = safe_names(servers, 24, unsafe=r"[^A-Za-z0-9-]+")
    return {name: f"mcp__{safe}__" for name, safe in names.items()}


def portable(schema: object) -> dict[str, Any]:
    """Return a schema of arguments, mended where that is safe, or raise ConfigError."""
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ConfigError("Its arguments are not an object.")
    if keys := schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum"}:
        raise ConfigError(f"Its schema has {min(keys)} at the top, which providers refuse.")
    if len(text := json.dumps(schema)) > _SCHEMA_CHARS:
        raise ConfigError(f"Its schema is past the limit of {_SCHEMA_CHARS:,} characters.")
    if re.search(r'"\$ref": "(?!#)', text):
        raise ConfigError("Its schema refers to another document.")
    mended = {"type": "object", "properties": {}, **json.loads(text, object_hook=_with_items)}
    properties, required = mended["properties"], mended.get("required", [])
    if not (_all_are(dict, properties, dict | bool) and _all_are(list, required, str)):
        raise ConfigError("Its schema has invalid properties, or an invalid list of required ones.")
    if not all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in properties):
        raise ConfigError("The name of one of its arguments has characters that providers refuse.")
    return mended


def _all_are(container: type, value: Any, kind: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, container) and all(isinstance(it, kind) for it in items)


def _with_items(part: dict[str, Any]) -> dict[str, Any]:
    """OpenAI refuses an array that does not say what it holds."""
    return {"items": {}, **part} if part.get("type") == "array" else part


def as_result(answer: "CallToolResult") -> ToolResult:
    texts, images = [], []
    for block in (it.model_dump(exclude_none=True) for it in answer.content):
        part = block.get("resource", block)
        kind, data = part.get("mime_type", block["type"]), part.get("data", part.get("blob"))
        if "text" in part:
            texts.append(part["text"])
        elif data is None:
            texts.append(f"[Resource {part.get('name', '')}: {part.get('uri')}]")
        elif kind.startswith("image/") and (image := _decoded(data)):
            images.append(image)
        else:
            texts.append(f"[Data of the type {kind}, which cannot be shown.]")
    if not texts and answer.structured_content is not None:
        texts.append(json.dumps(answer.structured_content, ensure_ascii=False))
    error = "tool_error" if answer.is_error else None
    return ToolResult("\n".join(texts), error=error, images=images)


def _decoded(data: str) -> bytes | None:
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError):
        return None
