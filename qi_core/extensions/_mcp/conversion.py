"""Converting an MCP server's tool names and schemas into ones that every model provider accepts."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from qi_core._util.text_and_json import Json
from qi_core.errors import ConfigError

_MAX_SCHEMA_CHARS = 100_000
_MAX_SERVER_NAME_CHARS = 24
_DIGEST_CHARS = 8


def safe_names(
    names: Iterable[str], max_length: int, *, unsafe: str = r"[^A-Za-z0-9_-]"
) -> dict[str, str]:
    """Map each name to a distinct safe one. The result does not depend on the order of the names.

    Whatever matches `unsafe` becomes an underscore. A name also gets a hash at its end if it is too
    long, if only underscores are left, or if the change has made it the same as another.
    """
    safe_by_name = {name: re.sub(unsafe, "_", name) for name in names}
    counts = Counter(safe_by_name.values())
    for name, safe in safe_by_name.items():
        collides = safe != name and counts[safe] > 1
        if len(safe) > max_length or not safe.strip("_") or collides:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
            stem = safe[: max_length - _DIGEST_CHARS - 1].rstrip("_")
            safe_by_name[name] = f"{stem}_{digest}".lstrip("_")
    return safe_by_name


def tool_prefixes(server_names: Iterable[str]) -> dict[str, str]:
    """Map each server's name to the prefix of its tools' names, `mcp__SERVER__`.

    SERVER never contains `__`, so that one server's tool cannot pass for another's.
    """
    safe_by_name = safe_names(server_names, _MAX_SERVER_NAME_CHARS, unsafe=r"[^A-Za-z0-9-]+")
    return {name: f"mcp__{safe}__" for name, safe in safe_by_name.items()}


def portable_schema(schema: object) -> Json:
    """Return a tool's input schema, with the repairs that are safe to make.

    Raises ConfigError if some provider would still refuse the schema.
    """
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ConfigError("Its arguments are not an object.")
    if keywords := schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum"}:
        raise ConfigError(f"Its schema has {min(keywords)} at the top, which providers refuse.")
    text = json.dumps(schema)
    if len(text) > _MAX_SCHEMA_CHARS:
        raise ConfigError(f"Its schema is past the limit of {_MAX_SCHEMA_CHARS:,} characters.")
    if re.search(r'"\$ref": "(?!#)', text):
        raise ConfigError("Its schema refers to another document.")
    repaired = {"type": "object", "properties": {}, **json.loads(text, object_hook=_with_items)}
    if not _has_valid_properties(repaired):
        raise ConfigError("Its schema has invalid properties, or an invalid list of required ones.")
    if not all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in repaired["properties"]):
        raise ConfigError("The name of one of its arguments has characters that providers refuse.")
    return repaired


def _has_valid_properties(schema: Json) -> bool:
    """Return True if `properties` is an object of schemas, and `required` a list of names."""
    properties = schema["properties"]
    required = schema.get("required", [])
    return (
        isinstance(properties, dict)
        and all(isinstance(value, dict | bool) for value in properties.values())
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
    )


def _with_items(schema: Json) -> Json:
    """Add `items` to the schema of an array that has none, since OpenAI requires it."""
    return {"items": {}, **schema} if schema.get("type") == "array" else schema
