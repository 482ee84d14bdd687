"""Translation of the library's events into Codex's."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from qi_cli._events import fallback_notice
from qi_cli._protocols import FILE_TOOLS, TASK_TOOLS, Target, Targets, list_tasks
from qi_core import Runtime, Session, ToolResult, Usage, events

JsonObject = dict[str, Any]


def to_line(event: JsonObject) -> str:
    """Serialise an event as one line of ASCII.

    Codex's SDK reads with Node's readline, which would also end a line at a raw U+2028.
    """
    return json.dumps(event) + "\n"


def turn_failed(message: str) -> JsonObject:
    return {"type": "turn.failed", "error": {"message": message}}


def turn_completed(usage: Usage) -> JsonObject:
    tokens = {
        "input_tokens": usage.prompt_tokens,
        "cached_input_tokens": usage.cache_read_tokens,
        "cache_write_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.completion_tokens,
        "reasoning_output_tokens": usage.reasoning_tokens,
    }
    return {"type": "turn.completed", "usage": tokens}


class ItemTranslator:
    """Turns the events of one turn into Codex's `item.*` events.

    Codex has no deltas, so text and reasoning are sent when their step has ended.
    """

    def __init__(self, runtime: Runtime, session: Session, targets: Targets) -> None:
        self.last_message: str | None = None
        """The text of the last `agent_message`."""
        self._runtime = runtime
        self._session = session
        self._targets = targets
        self._ids = (f"item_{number}" for number in itertools.count())
        self._thinking: list[str] = []
        self._open_calls: dict[str, JsonObject] = {}
        """The item of each call that has started and not ended, by the call's id."""
        self._todo_item: JsonObject | None = None

    async def translate(self, event: events.Event) -> list[JsonObject]:
        """Return the events to send for one of the library's events."""
        match event:
            case events.ThinkingDelta():
                self._thinking.append(event.text)
            case events.StepEnd():
                return list(self._end_step(event.text))
            case events.ToolStart() if event.name not in TASK_TOOLS:
                item = {"id": next(self._ids), **self._describe_call(event)}
                self._open_calls[event.call_id] = item
                # Codex has no status for a file change that is still running.
                return [] if event.name in FILE_TOOLS else [_item_event("started", item)]
            case events.ToolEnd() if event.call_id in self._open_calls:
                item = self._open_calls.pop(event.call_id)
                return [_item_event("completed", _with_result(item, event.result))]
            case events.ToolEnd():
                return await self._update_todo_list()
            case events.Retrying():
                self._thinking = []
                return [self.warning(f"{event.reason} Trying again.")]
            case events.Notice(text=text) | events.SubagentEvent(event=events.Notice(text=text)):
                return [self.warning(text)]
            case _ if notice := fallback_notice(event):
                return [self.warning(notice)]
        return []

    def message(self, text: str) -> JsonObject:
        self.last_message = text
        return self._completed_item("agent_message", text=text)

    def warning(self, text: str) -> JsonObject:
        return self._completed_item("error", message=text)

    def close_open_items(self) -> Iterator[JsonObject]:
        """Yield `item.completed` for each item that is still open at the end of the turn."""
        aborted = ToolResult("The turn ended before this call did.", error="aborted")
        for item in self._open_calls.values():
            yield _item_event("completed", _with_result(item, aborted))
        if self._todo_item:
            yield _item_event("completed", self._todo_item)

    def _completed_item(self, item_type: str, **fields: str) -> JsonObject:
        return _item_event("completed", {"id": next(self._ids), "type": item_type, **fields})

    def _end_step(self, text: str) -> Iterator[JsonObject]:
        thinking = "".join(self._thinking)
        self._thinking = []
        if thinking.strip():
            yield self._completed_item("reasoning", text=thinking)
        if text.strip():
            yield self.message(text)

    def _describe_call(self, call: events.ToolStart) -> JsonObject:
        """Return the fields of the item for a call that has just started."""
        arguments = call.arguments
        if call.name == "bash":
            return {
                "type": "command_execution",
                "command": str(arguments.get("command", "")),
                "aggregated_output": "",
                "status": "in_progress",
            }
        targets = self._targets.by_call_id.pop(call.call_id, [])
        if not targets and call.name in FILE_TOOLS:  # It was refused before the guards ran.
            targets = [Target.of_call(self._runtime.workspace.root, call.name, arguments)]
        if targets:
            kinds = {target.path: target.kind for target in targets}
            changes = [{"path": path, "kind": kind} for path, kind in kinds.items()]
            return {"type": "file_change", "changes": changes}
        if call.name == "web_search":
            return {"type": "web_search", "query": str(arguments.get("query", ""))}
        if call.name.startswith("mcp__"):
            server, _, tool = call.name.removeprefix("mcp__").partition("__")
        else:  # Codex has no item for our other tools, so they pose as an MCP server named qi.
            server, tool = "qi", call.name
        return {
            "type": "mcp_tool_call",
            "server": server,
            "tool": tool,
            "arguments": dict(arguments),
            "status": "in_progress",
        }

    async def _update_todo_list(self) -> list[JsonObject]:
        tasks = await list_tasks(self._runtime, self._session)
        todos = [{"text": text, "completed": status == "completed"} for text, status in tasks]
        previous = self._todo_item
        if previous is None:
            if not todos:
                return []
            self._todo_item = {"id": next(self._ids), "type": "todo_list", "items": todos}
            return [_item_event("started", self._todo_item)]
        if not todos:  # The library clears a to-do list when its last item is done.
            todos = [{**todo, "completed": True} for todo in previous["items"]]
        self._todo_item = {**previous, "items": todos}
        return [] if self._todo_item == previous else [_item_event("updated", self._todo_item)]


def _item_event(stage: str, item: JsonObject) -> JsonObject:
    return {"type": f"item.{stage}", "item": item}


def _with_result(item: JsonObject, result: ToolResult) -> JsonObject:
    """Return a call's item with its final status and its result."""
    if item["type"] == "web_search":
        return item
    item = {**item, "status": "failed" if result.error else "completed"}
    if item["type"] == "command_execution":
        item["aggregated_output"] = result.text.removeprefix(f"exit={result.exit_code}\n")
        if result.exit_code is not None:
            item["exit_code"] = result.exit_code
    elif item["type"] == "mcp_tool_call" and result.error:
        item["error"] = {"message": result.text}
    elif item["type"] == "mcp_tool_call":
        content = [{"type": "text", "text": result.text}]
        item["result"] = {"content": content, "structured_content": None}
    return item
