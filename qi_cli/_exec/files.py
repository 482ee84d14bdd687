"""Reading and writing the files that the flags of `qi exec` name."""

import json
import os
from typing import Any

from qi_core import Attachment, Limits
from qi_core.errors import InvalidInput, QiError
from qi_core.workspaces import replace_file

_MAX_SCHEMA_BYTES = 1_000_000


def read_image(path: str) -> Attachment:
    return Attachment(os.path.basename(path), _read(path, Limits().prompt_image_bytes))


def _read(path: str, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InvalidInput(f"{path} is past the limit of {limit:,} bytes. Give a smaller file.")
    return data


def read_schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(_read(path, _MAX_SCHEMA_BYTES))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--output-schema {path} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InvalidInput(f"--output-schema {path} must hold an object.")
    return schema


def write_answer(path: str, text: str) -> None:
    """Write the file of `--output-last-message`, so that a reader never sees half of it."""
    try:
        replace_file(path, text.encode())
    except OSError as error:
        raise QiError(
            f"Cannot write {path}: {error.strerror}. The session has the answer."
        ) from None
