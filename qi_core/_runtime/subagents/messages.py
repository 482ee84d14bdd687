"""Messages between agents: their checks, and the text in which a model is told of them."""

import json
import re

from qi_core._runtime.state import RuntimeState
from qi_core._session import entry_format
from qi_core._session.views import AgentMail, Report
from qi_core._session_manager.children import Child
from qi_core._util.text_and_json import Json, shorten, valid_unicode
from qi_core.errors import InvalidInput, LimitExceeded

PARENT = "parent"
"""The name by which a subagent addresses its parent."""


def build_mail(runtime: RuntimeState, text: str, *, sender: str, is_to_self: bool) -> Json:
    """Check a message, and return its entry with any keys masked."""
    if not (isinstance(text, str) and text.strip()):
        raise InvalidInput("The message is empty. Give it some text.")
    limit = runtime.limits.message_chars
    if len(text) > limit:
        raise LimitExceeded(
            f"The message has {len(text):,} characters, past the limit of {limit:,} "
            "(Limits.message_chars). Shorten it, or put the text in a file and name that."
        )
    if is_to_self:
        raise InvalidInput("A message cannot go to its own sender. Name another recipient.")
    return entry_format.agent_mail(valid_unicode(sender), runtime.hooks.mask(valid_unicode(text)))


def format_report(child: Child, report: Report) -> str:
    name, title = child.assignment.name, child.assignment.title
    labels = {"id": child.id, "name": name, "task": title, "status": report.status}
    return _framed("report", report.text, labels)


def format_mail(mail: AgentMail) -> str:
    return _framed("message", mail.text, {"from": mail.sender})


def _framed(kind: str, text: str, labels: Json) -> str:
    """Put text in a frame that neither the text nor a label can close, to speak as the user."""
    attributes = " ".join(
        f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items() if value
    )
    inside = re.sub(r"<(?=\s*/?\s*agent-)", "&lt;", f"{attributes}>\n{text}", flags=re.I)
    return f"<agent-{kind} {inside}\n</agent-{kind}>"


def shorten_report(text: str, limit: int, recall_tool: str | None, entry_id: str) -> str:
    """Return as much of a report as fits, with a note on how to read the rest."""
    if len(text) <= limit:
        return text
    way_back = f'; {recall_tool}(id="{entry_id}") has all of it' if recall_tool else ""
    return f"{shorten(text, limit)}\n[The report has {len(text):,} characters{way_back}]"
