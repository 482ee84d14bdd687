"""The form in which a recording keeps requests, so that two runs can be compared."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from qi_core._messages import Request
from qi_core._util.json import Json, as_objects, as_text, dumps, loads
from qi_core.masking import Masker

FORMAT = {"format": "qi_core.recording", "version": 1}

_VOLATILE = (
    r'(?<=<context name="date">\n).*',
    r'(?<=\(id=")[0-9a-f]{12}(?="\) has (all of )?it\])',  # the entry of what was shortened
    r'(?<=<agent-report id=")[0-9a-f]{8}',
)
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
        marks = {os.fspath(value): f"{{{{{name}}}}}" for name, value in (values or {}).items()}
        self._marks = sorted(marks.items(), key=lambda pair: -len(pair[0]))  # one may hold another

    def hide(self, value: Any, secrets: Iterable[str] = ()) -> Any:
        """Return JSON with the placeholders, and without these keys or the environment's."""
        masker = Masker(secrets)
        masker.learn(os.environ)

        def hide(text: str) -> str:
            for real, mark in self._marks:
                text = text.replace(real, mark) if real else text
            return masker.mask(text)

        return _map_texts(value, hide)

    def fill(self, value: Any) -> Any:
        def fill(text: str) -> str:
            for real, mark in self._marks:
                text = text.replace(mark, real)
            return text

        return _map_texts(value, fill)


def as_json(request: Request) -> Json:
    """Return what is compared of a request. The ids of calls, which are random, are numbered."""
    said: Json = loads(dumps({"messages": [*map(dict, request.messages)]}))
    numbers: dict[str, str] = {}
    for message in said["messages"]:
        for call in as_objects(message.get("tool_calls")):
            call["id"] = numbers.setdefault(call["id"], f"call {len(numbers) + 1}")
        if "tool_call_id" in message:
            message["tool_call_id"] = numbers.get(message["tool_call_id"])
    return {
        "thinking": request.thinking,
        "tools": loads(dumps([*map(dict, request.tools)])),
        **said,
    }


def shrink(request: Json, last: Json) -> Json:
    """Leave out what the request before had too. `extends` counts the messages that they share."""
    earlier, shared = last.get("messages", []), 0
    while shared < min(len(earlier), len(request["messages"])):
        if earlier[shared] != request["messages"][shared]:
            break
        shared += 1
    changed = {key: value for key, value in request.items() if last.get(key, ...) != value}
    return {**changed, "extends": shared, "messages": request["messages"][shared:]}


def expand(stored: Json, last: Json) -> Json:
    messages = [*last.get("messages", [])[: stored["extends"]], *stored["messages"]]
    return {**{key: {**last, **stored}[key] for key in ("thinking", "tools")}, "messages": messages}


def as_lines(request: Json, ignore: Iterable[re.Pattern[str]]) -> list[str]:
    """Write a request out for a person, which is also the form in which it is compared."""
    text = "\n".join(_blocks(request))
    for pattern in (*map(re.compile, _VOLATILE), *ignore):
        text = pattern.sub("...", text)
    return text.split("\n")


def _blocks(request: Json) -> Iterator[str]:
    yield f"[thinking] {request['thinking']}"
    for tool in request["tools"]:
        yield f"[tool] {json.dumps(tool.get('function', tool), ensure_ascii=False, indent=1)}"
    for message in request["messages"]:
        rest = {key: value for key, value in message.items() if key not in ("role", "content")}
        yield f"[{message.get('role')}] {as_text(rest or None)}".rstrip()
        yield as_text(message.get("content"))


def same_line(recorded: str, now: str) -> bool:
    """Where a key was taken out, any text will do: a replay has no key to take out."""
    if recorded == now or Masker.MARK not in recorded:
        return recorded == now
    return bool(re.fullmatch(".+".join(map(re.escape, recorded.split(Masker.MARK))), now))


def difference(recorded: Sequence[str], now: Sequence[str]) -> str:
    old, new = [*recorded], [*now]
    for kind, start, end, start_now, end_now in difflib.SequenceMatcher(
        None, old, new
    ).get_opcodes():
        if kind == "replace":
            for i, j in zip(range(start, end), range(start_now, end_now), strict=False):
                old[i], new[j] = _side_by_side(old[i], new[j])
    lines = [*difflib.unified_diff(old, new, "recorded", "now", n=2, lineterm="")]
    shown = [line[:_LINE_CHARS] + "..." * (len(line) > _LINE_CHARS) for line in lines]
    return "\n".join(shown[:_DIFF_LINES] + ["..."] * (len(shown) > _DIFF_LINES))


def _side_by_side(recorded: str, now: str) -> tuple[str, str]:
    """Return two lines as they are shown: from shortly before the place where they part."""
    if same_line(recorded, now):
        return recorded, recorded
    shared = sum(1 for _ in takewhile(bool, map(str.__eq__, recorded, now)))
    skipped = shared - _LINE_CHARS // 2
    return (f"...{recorded[skipped:]}", f"...{now[skipped:]}") if skipped > 0 else (recorded, now)
