"""Showing a Jupyter notebook as cells, and keeping its JSON valid when the model changes it."""

import json
import re
from collections.abc import Callable
from typing import Any

from qi_core import ToolError

_OUTPUT_CHARS = 2000
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_BETWEEN_LINES = re.compile(rb'"source": ?\[(?:\s*"(?:[^"\\]|\\.)*?\\n)("\s*,\s*")')
"""Finds what stands between two lines of a cell's source, which is a list of strings."""


def cells_of(path: str, data: bytes) -> list[dict[str, Any]] | None:
    """Return a notebook's cells, or None if the file is not a valid notebook."""
    if not path.lower().endswith(".ipynb"):
        return None
    try:
        cells = json.loads(data)["cells"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    is_valid = isinstance(cells, list) and all(isinstance(cell, dict) for cell in cells)
    return cells if is_valid else None


def render(cells: list[dict[str, Any]], mask: Callable[[str], str]) -> str:
    """Return the cells' sources and the text of their outputs, each under a heading."""
    parts = []
    for number, cell in enumerate(cells, 1):
        parts += [f"[cell {number}: {cell.get('cell_type')}]", _joined(cell.get("source"))]
        outputs = cell.get("outputs")
        for output in outputs if isinstance(outputs, list) else ():
            text = mask(_COLOUR_CODE.sub("", _output_text(output)))
            if len(text) > _OUTPUT_CHARS:
                half = _OUTPUT_CHARS // 2
                gap = f"\n[... {len(text) - _OUTPUT_CHARS:,} characters left out ...]\n"
                text = text[:half] + gap + text[-half:]
            parts += ["[output]", text]
    return "".join(part.removesuffix("\n") + "\n" for part in parts if part) or "(no cells)"


def _output_text(output: object) -> str:
    if not isinstance(output, dict):
        return ""
    if output.get("output_type") == "error":
        summary = f"{output.get('ename')}: {output.get('evalue')}"
        traceback = _joined(output.get("traceback"), "\n")
        return (
            traceback if summary in _COLOUR_CODE.sub("", traceback) else f"{traceback}\n{summary}"
        )
    data = output.get("data")
    if not isinstance(data, dict):
        return _joined(output.get("text"))
    left_out = [f"({kind} is not shown)" for kind in data if kind != "text/plain"]
    return "\n".join(filter(None, [_joined(data.get("text/plain")), *left_out]))


def _joined(text: object, separator: str = "") -> str:
    """Return a notebook's text, which may be one string or a list of lines."""
    if isinstance(text, list):
        return separator.join(map(str, text))
    return text if isinstance(text, str) else ""


def as_stored(path: str, data: bytes, old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Return an edit's two texts as the notebook's JSON has them, if the old one is from a cell.

    Any other edit is returned as it is, and so applies to the file's own text.
    """
    cells = cells_of(path, data)
    if not cells or not any(old.decode() in _joined(cell.get("source")) for cell in cells):
        return old, new
    normalized = data.replace(b"\r\n", b"\n")
    # Jupyter stores a list of lines and leaves other letters as they are, but not every tool does.
    between = _BETWEEN_LINES.search(normalized)
    for separator in (between[1] if between else b"", b""):
        for ascii_only in (False, True):
            stored_old = _escape(old, separator, ascii_only)
            if stored_old in normalized:
                return stored_old, _escape(new, separator, ascii_only)
    return old, new


def _escape(text: bytes, separator: bytes, ascii_only: bool) -> bytes:
    lines = (json.dumps(line, ensure_ascii=ascii_only)[1:-1] for line in text.decode().split("\n"))
    escaped = (b"\\n" + separator).join(line.encode() for line in lines)
    # The text may end where the cell does, and then no further line follows.
    return escaped.removesuffix(separator) if text.endswith(b"\n") else escaped


def check_still_valid(path: str, old: bytes, new: bytes) -> None:
    """Raise ToolError if a change would turn a notebook into something that Jupyter cannot open."""
    if cells_of(path, new) is None and cells_of(path, old) is not None:
        raise ToolError(
            f"{path} is unchanged, because it would no longer be a notebook. The file is JSON, "
            "which read shows as cells. Use edit on the text of one cell, or a command."
        )
