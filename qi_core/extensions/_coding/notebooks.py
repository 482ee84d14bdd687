"""Showing a Jupyter notebook as cells, and keeping its JSON valid when the model changes it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from qi_core import ToolError

_OUTPUT_CHARS = 2000
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_SOURCE_KEY = re.compile(r'"source"\s*:\s*')
_KEY_AND_VALUE = re.compile(r'"\s*:\s*\S')
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_LIST_LAYOUT = re.compile(r'\[(\s*)"(?:[^"\\]|\\.)*+"(\s*,\s*)?.*?(\s*)\]', re.DOTALL)
"""Finds the space before a list's first string, between its strings, and after the last."""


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


def sources_of(path: str, data: bytes) -> list[str]:
    """Return the text of each of a notebook's cells."""
    return [_joined(cell.get("source")) for cell in cells_of(path, data) or ()]


def edits_cells(path: str, data: bytes, old_text: str, replace_all: bool) -> bool:
    """Return True if an edit is for a notebook's cells, and not for its JSON, such as metadata."""
    if cells_of(path, data) is None:
        return False
    sources = (source.replace("\r\n", "\n") + "\n" for source in sources_of(path, data))
    may_be_json = _KEY_AND_VALUE.search(old_text) and not replace_all
    return not may_be_json or any(old_text in source for source in sources)


def with_sources(path: str, data: bytes, sources: Mapping[int, str]) -> bytes:
    """Return a notebook with new text in the cells of these indexes. All else stays as it is."""
    text = data.decode()
    cells = cells_of(path, data) or []
    keys = _SOURCE_KEY.finditer(text)
    pieces = []
    position = 0
    for index, cell in enumerate(cells):
        for key in keys if "source" in cell else ():
            value, end = json.JSONDecoder().raw_decode(text, key.end())
            if value != cell["source"]:
                continue  # This key is in some metadata or output.
            if index in sources:
                stored = _as_stored(sources[index], text[key.end() : end], data.isascii())
                pieces += [text[position : key.end()], stored]
                position = end
                cell["source"] = json.loads(stored)
            break
    new = "".join([*pieces, text[position:]]).encode(errors="backslashreplace")
    if cells_of(path, new) != cells:
        raise ToolError(f"The cells of {path} cannot be told from its other data. Use a command.")
    return new


def _as_stored(source: str, old: str, is_ascii: bool) -> str:
    """Return a cell's source as JSON, laid out as its old source was."""
    # Jupyter leaves letters such as é as they are, and some other tools escape them.
    escapes = is_ascii and "\\u" in old
    layout = _LIST_LAYOUT.fullmatch(old)
    if layout is None:
        return json.dumps(source, ensure_ascii=escapes)
    opening, separator, closing = layout.groups()
    lines = [json.dumps(line, ensure_ascii=escapes) for line in _LINE.findall(source)]
    return f"[{opening}{(separator or f',{opening}').join(lines)}{closing}]" if lines else "[]"


def check_still_valid(path: str, old: bytes, new: bytes) -> None:
    """Raise ToolError if a change would turn a notebook into something that Jupyter cannot open."""
    if cells_of(path, new) is None and cells_of(path, old) is not None:
        raise ToolError(
            f"{path} is unchanged, because it would no longer be a notebook. The file is JSON, "
            "which read shows as cells. Use edit on the text of one cell, or a command."
        )
