"""How a model is told what another agent has said."""

import json
import re

from qi_core._messages import shorten
from qi_core._session import entry_format
from qi_core._session_manager.children import Child
from qi_core._util.json import Json, as_text

SOURCE = entry_format.SUBAGENT
"""The `injected_by` of these messages."""


def report(child: Child, entry: Json) -> str:
    given = child.assignment
    about = {"id": child.id, "name": given.name, "task": given.title, "status": entry.get("status")}
    return _framed("report", as_text(entry.get("text")), about)


def message(letter: Json) -> str:
    return _framed("message", as_text(letter.get("text")), {"from": letter.get("sender")})


def _framed(kind: str, text: str, about: Json) -> str:
    """Neither the text nor a label can close the frame, and so speak as the user."""
    labels = (f"{key}={json.dumps(it, ensure_ascii=False)}" for key, it in about.items() if it)
    inside = re.sub(r"<(?=\s*/?\s*agent-)", "&lt;", f"{' '.join(labels)}>\n{text}", flags=re.I)
    return f"<agent-{kind} {inside}\n</agent-{kind}>"


def previewed(text: str, limit: int, tool: str | None, id: str) -> str:
    """Return a report as it is shown in the entry with this id."""
    if len(text) <= limit:
        return text
    way_back = f'; {tool}(id="{id}") has all of it' if tool else ""
    return f"{shorten(text, limit)}\n[The report has {len(text):,} characters{way_back}]"
