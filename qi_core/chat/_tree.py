"""`/tree` and `/fork`: going back to an earlier point of the conversation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from qi_core._messages import Attachment, Prompt
from qi_core._session.entry_format import LABEL, NARRATION, qi_fields
from qi_core._session.session import Session
from qi_core._session.transcript import subject_of
from qi_core._session.tree import Entry
from qi_core._util.json import Json, as_object, as_objects, as_text
from qi_core.chat._desk import Desk
from qi_core.chat._view import Answer, Dialog, Option
from qi_core.commands import Outcome
from qi_core.errors import InvalidInput

_FILTERS = {
    "ctrl+d": "default",
    "ctrl+t": "no tools",
    "ctrl+u": "user only",
    "ctrl+l": "labelled",
    "ctrl+a": "all",
}
_SAID = ("user", "assistant", "summary")
_KINDS = {"default": (*_SAID, "tool"), "no tools": _SAID, "user only": ("user",), "labelled": ()}
_ROW_CHARS = 200

_Labels = Mapping[str, tuple[str, str]]
"""The text and the time of each, by the id of its entry."""


async def tree(desk: Desk, id: str) -> Outcome | None:
    if not desk.session.entries:
        raise InvalidInput("This session has nothing in it yet. Send a prompt first.")
    if id:
        return await _jump(desk, desk.session.branch(id)[-1])
    shown, times, filters = "default", False, [*_FILTERS.values()]
    answer: Answer | None = Answer()
    while answer and (answer := await desk.ask(_dialog(desk.session, shown, times, answer))):
        if answer.key == "enter":
            if outcome := await _jump(desk, desk.session.branch(answer.value)[-1]):
                return outcome
        elif answer.key == "ctrl+o":
            shown = filters[(filters.index(shown) + 1) % len(filters)]
        elif answer.key == "T":
            times = not times
        elif answer.key == "L" and answer.value:
            await _label(desk, answer.value)
        else:
            shown = _FILTERS.get(answer.key, shown)
    return None


def _dialog(session: Session, shown: str, times: bool, last: Answer) -> Dialog:
    labels, path = _labels(session), {it.id for it in session.branch()}
    options, here, begun = [], None, {""}
    for entry, depth, branch in _outline(session):
        kind, text = _gist(entry._data)
        label, time = labels.get(entry.id, ("", ""))
        if shown == "all" or kind in _KINDS[shown] or (label and shown != "user only"):
            mark = f"[{label}{f' {time}' * times}] " if label else ""
            if branch not in begun:
                mark, depth = f"└ {mark}", depth - 1
                begun.add(branch)
            current = entry.id in path
            options.append(Option(f"{mark}{text}", entry.id, depth=depth, current=current))
            here = entry.id if current else here
    return Dialog(
        title=f"Session tree ({shown})",
        options=options,
        selected=last.value if any(it.value == last.value for it in options) else here,
        field="Search",
        text=last.text,
        keys={"ctrl+o": "next filter", **_FILTERS, "L": "label", "T": "times"},
    )


def _outline(session: Session) -> Iterator[tuple[Entry, int, str]]:
    """Yield the entries, each with the number of forks above it and the first id after the last."""
    children = defaultdict(list)
    for entry in session.entries:
        children[entry.parent_id].append(entry)

    def below(id: str | None, depth: int, branch: str) -> list[tuple[Entry, int, str]]:
        found = children[id][::-1]
        return [(it, depth + 1, it.id) if found[1:] else (it, depth, branch) for it in found]

    stack = below(None, 0, "")
    while stack:
        yield (place := stack.pop())
        stack += below(place[0].id, *place[1:])


def _gist(data: Json) -> tuple[str, str]:
    """Return the kind of an entry, and a line for it."""
    kind, said = data.get("type"), as_text(data.get("content"))[:_ROW_CHARS]
    if kind == "message" and data.get("role") in _SAID and not data.get("injected_by"):
        return data["role"], f"{data['role']}: {said}"
    if kind == "tool":
        return "tool", f"{data.get('tool')}: {subject_of(as_object(data.get('args')))}"
    if kind in ("compaction", "branch_summary"):
        return "summary", f"summary: {as_text(data.get('summary'))[:_ROW_CHARS]}"
    if data.get("custom_type") == NARRATION and said.strip():
        return "tool", f"assistant: {said}"
    value = as_text(data.get("model_id") or data.get("thinking_level"))
    return "other", f"({data.get('custom_type') or kind}) {said or value}"


def _labels(session: Session) -> _Labels:
    """qi writes a label on the entry itself, or as an entry of that type."""
    found = {}
    for entry in session.entries:
        data = entry._data
        if data.get("custom_type") == LABEL:
            data = {**data, **as_object(data.get("data"))}
        if "label" in data:
            time = as_text(data.get("labelTimestamp") or data.get("ts"))[:16].replace("T", " ")
            found[as_text(data.get("targetId")) or entry.id] = as_text(data["label"]), time
    return found


async def _label(desk: Desk, id: str) -> None:
    old, _ = _labels(desk.session).get(id, ("", ""))
    if (new := await desk.write("Label", "Empty for none", text=old)) not in (None, old):
        async with desk.session.hold() as append:
            await append(LABEL, {"targetId": id, "label": new})


async def _jump(desk: Desk, entry: Entry) -> Outcome | None:
    """A prompt is taken back, to be sent anew. Returns None if the user backs out."""
    session = desk.session
    target = entry.parent_id if entry.starts_turn else entry.id
    kept = {it.id for it in session.branch(target)} if target else set()
    leaves_talk = any(it.id not in kept and it.type == "message" for it in session.branch())
    choice: int | None = 0
    focus = None
    if leaves_talk and not desk.settings.branch_summary.skip_prompt:
        labels = "No summary", "Summarise it", "Summarise it, with a focus"
        choice = await desk.choose("Should the model remember the branch that you leave?", *labels)
    if choice is None or (choice == 2 and not (focus := await desk.write("Focus", "What to keep"))):
        return None
    desk.doing("command", "Summarising the branch" if choice else "")
    await desk.runtime.move_to(session, target, summarize=bool(choice), focus=focus)
    await desk.adopt(session)
    if entry.starts_turn:
        desk.view.edit(await _as_prompt(session, entry))
    return Outcome(text="The next prompt goes on from here. /tree has the other branches.")


async def fork(desk: Desk, which: str) -> Outcome | None:
    session = desk.session
    prompts = {str(n): it for n, it in enumerate((e for e in session.branch() if e.starts_turn), 1)}
    if not prompts:
        raise InvalidInput("This branch has no prompt to fork before. Send one first.")
    if not which:
        options = [Option(f"{n}. {as_text(it['content']):.200}", n) for n, it in prompts.items()]
        title, last = "Fork before which prompt?", options[-1].value
        dialog = Dialog(title=title, options=options, selected=last, field="Search")
        if not (answer := await desk.ask(dialog)):
            return None
        which = answer.value
    if not (entry := prompts.get(which) or {it.id: it for it in prompts.values()}.get(which)):
        raise InvalidInput(f"Give a prompt's number, from 1 to {len(prompts)}, or its id.")
    if not await desk.may_leave():
        return None
    sessions = desk.sessions
    copy = (
        await sessions.fork(session, at=entry.parent_id) if entry.parent_id else sessions.reserve()
    )
    desk.view.edit(await _as_prompt(session, entry))
    return Outcome(session=copy, text=f"This is a fork of {session.id}, from before that prompt.")


async def _as_prompt(session: Session, entry: Entry) -> Prompt:
    """A file that its text names is attached anew when it is sent."""
    text, images = as_text(entry._data.get("content")), []
    for it in as_objects(qi_fields(entry._data).get("attachments")):
        name, is_image = as_text(it.get("name")), as_text(it.get("media_type")).startswith("image/")
        is_named = any(f"@{start}{name}" in text for start in ("", '"', "image:"))
        if is_image and not is_named and (data := await session.blob(as_text(it.get("blob")))):
            images.append(Attachment(name, data))
    return Prompt(text, attachments=images)
