"""From the library's events to Codex's."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from qi_cli._driven import FILE_TOOLS, TASK_TOOLS, Target, Targets, absolute, tasks
from qi_core import Runtime, Session, ToolResult, Usage, events

Json = dict[str, Any]


def failed(message: str) -> Json:
    return {"type": "turn.failed", "error": {"message": message}}


def completed(used: Usage) -> Json:
    usage = {
        "input_tokens": used.prompt_tokens,
        "cached_input_tokens": used.cache_read_tokens,
        "cache_write_input_tokens": used.cache_write_tokens,
        "output_tokens": used.completion_tokens,
        "reasoning_output_tokens": used.reasoning_tokens,
    }
    return {"type": "turn.completed", "usage": usage}


class Items:
    """One turn's. Codex has no deltas, so text and reasoning come when their step has ended."""

    def __init__(self, runtime: Runtime, session: Session, targets: Targets) -> None:
        self.message: str | None = None
        """The text of the last `agent_message`."""
        self._runtime, self._session, self._targets = runtime, session, targets
        self._ids = (f"item_{number}" for number in itertools.count())
        self._thinking: list[str] = []
        self._open: dict[str, Json] = {}
        """The items of the calls that have started, by call."""
        self._todos: Json | None = None

    async def of(self, event: events.Event) -> list[Json]:
        match event:
            case events.ThinkingDelta():
                self._thinking.append(event.text)
            case events.StepEnd():
                return [*self._step(event.text)]
            case events.ToolStart() if event.name not in TASK_TOOLS:
                self._open[event.call_id] = item = {"id": next(self._ids), **self._call(event)}
                # A change has no status but that of its end.
                return [] if event.name in FILE_TOOLS else [_event("started", item)]
            case events.ToolEnd() if event.call_id in self._open:
                return [_event("completed", _ended(self._open.pop(event.call_id), event.result))]
            case events.ToolEnd():
                return await self._todo_list()
            case events.Retrying():
                self._thinking = []
                return [self.warn(f"{event.reason} Trying again.")]
            case events.Notice(text=text) | events.SubagentEvent(event=events.Notice(text=text)):
                return [self.warn(text)]
        return []

    def say(self, text: str) -> Json:
        self.message = text
        return self._whole("agent_message", text=text)

    def warn(self, text: str) -> Json:
        return self._whole("error", message=text)

    def closing(self) -> Iterator[Json]:
        """Complete what is still open at the end of the turn."""
        cut = ToolResult("The turn ended before this call did.", error="aborted")
        yield from (_event("completed", _ended(it, cut)) for it in self._open.values())
        if self._todos:
            yield _event("completed", self._todos)

    def _whole(self, type: str, **fields: str) -> Json:
        return _event("completed", {"id": next(self._ids), "type": type, **fields})

    def _step(self, text: str) -> Iterator[Json]:
        thinking, self._thinking = "".join(self._thinking), []
        if thinking.strip():
            yield self._whole("reasoning", text=thinking)
        if text.strip():
            yield self.say(text)

    def _call(self, call: events.ToolStart) -> Json:
        arguments, running = call.arguments, {"status": "in_progress"}
        if call.name == "bash":
            command = str(arguments.get("command", ""))
            return {
                "type": "command_execution",
                "command": command,
                "aggregated_output": "",
                **running,
            }
        if call.name in FILE_TOOLS:
            refused = Target(absolute(self._runtime.workspace.root, arguments.get("path", "")))
            path, old = self._targets.by_call.pop(call.call_id, refused)
            change = {
                "path": path,
                "kind": "add" if call.name == "write" and old is None else "update",
            }
            return {"type": "file_change", "changes": [change]}
        if call.name == "web_search":
            return {"type": "web_search", "query": str(arguments.get("query", ""))}
        # Codex has no item for our other tools, so they are those of a server called qi.
        server, _, tool = call.name.removeprefix("mcp__").partition("__")
        server, tool = (server, tool) if call.name.startswith("mcp__") else ("qi", call.name)
        named = {"server": server, "tool": tool, "arguments": dict(arguments)}
        return {"type": "mcp_tool_call", **named, **running}

    async def _todo_list(self) -> list[Json]:
        found = await tasks(self._runtime, self._session)
        items = [{"text": text, "completed": status == "completed"} for text, status in found]
        if before := self._todos:  # a to-do list is cleared when its last item is done
            self._todos = {
                **before,
                "items": items or [{**it, "completed": True} for it in before["items"]],
            }
        elif items:
            self._todos = {"id": next(self._ids), "type": "todo_list", "items": items}
        if self._todos is None or self._todos == before:
            return []
        return [_event("updated" if before else "started", self._todos)]


def _event(stage: str, item: Json) -> Json:
    return {"type": f"item.{stage}", "item": item}


def _ended(item: Json, result: ToolResult) -> Json:
    ending: Json = {"status": "failed" if result.error else "completed"}
    if item["type"] == "web_search":
        return item
    if item["type"] == "command_execution":
        ending["aggregated_output"] = result.text.removeprefix(f"exit={result.exit_code}\n")
        ending |= {} if result.exit_code is None else {"exit_code": result.exit_code}
    elif item["type"] == "mcp_tool_call" and result.error:
        ending["error"] = {"message": result.text}
    elif item["type"] == "mcp_tool_call":
        content = [{"type": "text", "text": result.text}]
        ending["result"] = {"content": content, "structured_content": None}
    return {**item, **ending}


def as_line(event: Json) -> str:
    """Node's readline, which the SDK uses, also ends a line at U+2028, so all is ASCII."""
    return json.dumps(event) + "\n"
