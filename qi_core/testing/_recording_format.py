"""How a recording stores requests, and how a replay compares new requests with them."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from qi_core._messages import Request
from qi_core._util.schemas import without_null_defaults
from qi_core._util.text_and_json import Json, as_objects, as_text, dumps, loads
from qi_core.masking import Masker

FORMAT = {"format": "qi_core.recording", "version": 1}

_VOLATILE = (
    r'(?<=<context name="date">\n).*',
    r'(?<=\(id=")[0-9a-f]{12}(?="\) has (all of )?it\])',  # the id of a shortened entry
    r'(?<=<agent-report id=")[0-9a-f]{8}',
    r'(?<="description": "Read text, an image).*(?= or a notebook)',  # what `read` can show
)
"""Patterns for text that differs between runs or releases, which comparisons ignore."""
_MACHINE_FACT = r'(?s)<context name="project">\n.*?\n</context>\n'
"""The platform and the listing, which differ between the machines that record and replay."""
_DIFF_LINES = 60
_LINE_CHARS = 300


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return JSON with a function applied to each of its strings."""
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Placeholders:
    """Text that differs from run to run, and the names that stand for it in the file."""

    def __init__(self, values: Mapping[str, str | os.PathLike[str]] | None) -> None:
        by_text = {os.fspath(value): f"{{{{{name}}}}}" for name, value in (values or {}).items()}
        # Longest first, since one text may contain another.
        self._replacements = sorted(by_text.items(), key=lambda pair: -len(pair[0]))

    def hide(self, value: Any, secrets: Iterable[str] = ()) -> Any:
        """Return JSON with placeholders put in, and these secrets and the environment's masked."""
        masker = Masker(secrets)
        masker.learn(os.environ)

        def hide(text: str) -> str:
            for real_text, placeholder in self._replacements:
                if real_text:
                    text = text.replace(real_text, placeholder)
            return masker.mask(text)

        return _map_texts(value, hide)

    def fill(self, value: Any) -> Any:
        """Return JSON with each placeholder replaced by this run's text."""

        def fill(text: str) -> str:
            for real_text, placeholder in self._replacements:
                text = text.replace(placeholder, real_text)
            return text

        return _map_texts(value, fill)


def request_as_json(request: Request) -> Json:
    """Return a copy of the parts of a request that are compared, with random call ids numbered."""
    messages: list[Json] = loads(dumps([dict(message) for message in request.messages]))
    numbers: dict[str, str] = {}
    for message in messages:
        for call in as_objects(message.get("tool_calls")):
            call["id"] = numbers.setdefault(call["id"], f"call {len(numbers) + 1}")
        if "tool_call_id" in message:
            message["tool_call_id"] = numbers.get(message["tool_call_id"])
    return {
        "thinking": request.thinking,
        "options": loads(dumps(dict(request.options))),
        "tools": loads(dumps([dict(tool) for tool in request.tools])),
        "messages": messages,
    }


def compress(request: Json, previous: Json) -> Json:
    """Return a request without what it shares with the previous one.

    `extends` is the number of leading messages that the two have in common.
    """
    earlier = previous.get("messages", [])
    shared = 0
    while shared < min(len(earlier), len(request["messages"])):
        if earlier[shared] != request["messages"][shared]:
            break
        shared += 1
    changed = {key: value for key, value in request.items() if previous.get(key, ...) != value}
    return {**changed, "extends": shared, "messages": request["messages"][shared:]}


def expand(stored: Json, previous: Json) -> Json:
    """Return the whole request that `compress` stored."""
    messages = [*previous.get("messages", [])[: stored["extends"]], *stored["messages"]]
    merged = {"options": {}, **previous, **stored, "messages": messages}
    return {key: merged[key] for key in ("thinking", "options", "tools", "messages")}


def request_as_lines(request: Json, ignore: Iterable[re.Pattern[str]]) -> list[str]:
    """Return a request as readable lines, which are both compared and shown in a diff."""
    text = re.sub(_MACHINE_FACT, "", "\n".join(_text_blocks(request)))
    for pattern in (*map(re.compile, _VOLATILE), *ignore):
        text = pattern.sub("...", text)
    return text.split("\n")


def _text_blocks(request: Json) -> Iterator[str]:
    yield f"[thinking] {request['thinking']}"
    if request["options"]:
        yield f"[options] {json.dumps(request['options'], ensure_ascii=False, sort_keys=True)}"
    for tool in request["tools"]:
        function = dict(tool.get("function", tool))
        # Recordings of the first release spell out the null of each optional argument.
        function["parameters"] = without_null_defaults(function.get("parameters"))
        yield f"[tool] {json.dumps(function, ensure_ascii=False, indent=1)}"
    for message in request["messages"]:
        rest = {key: value for key, value in message.items() if key not in ("role", "content")}
        yield f"[{message.get('role')}] {as_text(rest or None)}".rstrip()
        yield as_text(message.get("content"))


def lines_match(recorded: str, current: str) -> bool:
    """Return whether two lines are equal, with any text allowed where a key was masked.

    A replay does not know the key, so it cannot mask the same text in its own line.
    """
    if recorded == current or Masker.MARK not in recorded:
        return recorded == current
    pattern = ".+".join(re.escape(part) for part in recorded.split(Masker.MARK))
    return bool(re.fullmatch(pattern, current))


def format_diff(recorded: Sequence[str], current: Sequence[str]) -> str:
    """Return a unified diff of two requests, short enough for an error message."""
    old, new = list(recorded), list(current)
    opcodes = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for kind, old_start, old_end, new_start, new_end in opcodes:
        if kind == "replace":
            for i, j in zip(range(old_start, old_end), range(new_start, new_end), strict=False):
                old[i], new[j] = _align_for_diff(old[i], new[j])
    lines = list(difflib.unified_diff(old, new, "recorded", "now", n=2, lineterm=""))
    shown = [
        f"{line[:_LINE_CHARS]}..." if len(line) > _LINE_CHARS else line
        for line in lines[:_DIFF_LINES]
    ]
    if len(lines) > _DIFF_LINES:
        shown.append("...")
    return "\n".join(shown)


def _align_for_diff(recorded: str, current: str) -> tuple[str, str]:
    """Return two lines as the diff shows them: starting shortly before their first difference."""
    if lines_match(recorded, current):
        return recorded, recorded
    skipped = len(os.path.commonprefix([recorded, current])) - _LINE_CHARS // 2
    if skipped <= 0:
        return recorded, current
    return f"...{recorded[skipped:]}", f"...{current[skipped:]}"
