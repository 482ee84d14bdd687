"""From the library's events to the updates of one session."""

from collections.abc import Mapping
from typing import Any

import acp
from acp import schema

from qi_cli._acp import content
from qi_cli._driven import FILE_TOOLS, TASK_TOOLS, Target, Targets, absolute, tasks
from qi_core import PendingCall, Runtime, Session, events
from qi_core.chat import transcript

_CHUNKS: dict[str, Any] = {
    "user": schema.UserMessageChunk,
    "assistant": schema.AgentMessageChunk,
    "thinking": schema.AgentThoughtChunk,
}


class Updates:
    def __init__(
        self,
        client: acp.Client,
        runtime: Runtime,
        session: Session,
        targets: Targets,
        takes_notices: bool,
    ) -> None:
        self.finish_reason: str | None = None
        """That of the last reply."""
        self._client, self._runtime, self._session = client, runtime, session
        self._targets, self._takes_notices = targets, takes_notices
        self._open: dict[str, Mapping[str, Any]] = {}
        """The arguments of the calls that the client knows of, and that have not ended."""
        self._ended: set[str] = set()
        self._last: str | None = None
        """The kind of the last chunk, while no other update has come since."""
        self._is_over = False
        """Whether the message of that chunk has ended."""

    async def send(self, update: Any) -> None:
        await self._client.session_update(session_id=self._session.id, update=update)

    async def say(self, kind: str, words: str, *, whole: bool = True) -> None:
        """A client joins the chunks of one kind, so two messages need a break between them."""
        gap = "\n\n" if self._last == kind and (self._is_over or whole) else ""
        self._last, self._is_over = kind, whole
        await self.send(_CHUNKS[kind](content=content.text(gap + words)))

    async def notice(self, words: str) -> None:
        if self._takes_notices:
            await self.send(schema.SessionUpdateNotice(severity="warning", title=words))
        else:  # not as a message, which a program would take for part of the answer
            await self.say("thinking", f"Notice: {words}")

    async def hear(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                await self.say("assistant", event.text, whole=False)
            case events.ThinkingDelta():
                await self.say("thinking", event.text, whole=False)
            case events.StepEnd():
                self.finish_reason, self._is_over = event.finish_reason, True
            case events.Retrying():
                self._is_over = True
                await self.notice(f"{event.reason} The reply starts again.")
            case events.Notice(text=text) | events.SubagentEvent(event=events.Notice(text=text)):
                await self.notice(text)
            case events.TitleSet():
                await self.send(schema.SessionInfoUpdate(title=event.title))
            case events.ToolStart() | events.ToolEnd():
                await self._tool(event)
            case events.SubagentEvent(event=events.ToolStart() | events.ToolEnd() as inner):
                if inner.call_id in self._open:  # since the user was asked about it
                    await self._tool(inner)

    async def _tool(self, event: events.ToolStart | events.ToolEnd) -> None:
        if (id := event.call_id) in self._ended:  # by a cancel, before the library closed it
            return
        if isinstance(event, events.ToolStart):
            fields = content.call(self._runtime.workspace.root, event.name, event.arguments)
            # Not its change: the call may yet be refused. One that was asked about has that.
            await self._begin(
                id, event.arguments, "in_progress", {} if id in self._open else fields
            )
            return
        target = self._targets.by_call.pop(id, None)
        fields = {"content": content.result(event.result.text)}
        if target and id in self._open and not event.result.error:
            fields = content.change(self._open[id], target)
        await self._end(
            id,
            "failed" if event.result.error else "completed",
            {"title": event.name} | fields if id not in self._open else fields,
        )
        if event.name in TASK_TOOLS:
            await self.plan()

    async def _begin(
        self,
        id: str,
        arguments: Mapping[str, Any],
        status: schema.ToolCallStatus,
        fields: Mapping[str, Any],
    ) -> None:
        update = schema.ToolCallProgress if id in self._open else schema.ToolCallStart
        self._open[id], self._last = arguments, None
        await self.send(update(tool_call_id=id, status=status, **fields))

    async def _end(self, id: str, status: schema.ToolCallStatus, fields: Mapping[str, Any]) -> None:
        update = (
            schema.ToolCallStart if self._open.pop(id, None) is None else schema.ToolCallProgress
        )
        self._ended.add(id)
        self._last = None
        await self.send(update(tool_call_id=id, status=status, **fields))

    async def propose(self, call: PendingCall) -> schema.ToolCallUpdate:
        """Show a call that waits, and return it as a request for permission names it."""
        fields = content.call(root := self._runtime.workspace.root, call.name, call.arguments)
        if call.name in FILE_TOOLS:
            unseen = Target(absolute(root, call.arguments.get("path")))
            fields |= content.change(call.arguments, self._targets.by_call.get(call.id, unseen))
        if call.subagent:
            fields["title"] += f" (subagent {call.subagent})"
        await self._begin(call.id, call.arguments, "pending", fields)
        return schema.ToolCallUpdate(tool_call_id=call.id, **fields)

    async def end_turn(self, *, keep: set[str]) -> None:
        """No call is left spinning, but for those that are to be kept."""
        for id in self._open.keys() - keep:
            await self._end(id, "failed", {})
        self._last = None

    async def plan(self, *, if_any: bool = False) -> None:
        found: list[Any] = await tasks(self._runtime, self._session)
        entries = [
            schema.PlanEntry(content=it, priority="medium", status=state) for it, state in found
        ]
        if entries or not if_any:
            await self.send(schema.AgentPlanUpdate(entries=entries))

    async def usage(self, tokens: int, window: int | None) -> None:
        if window:
            cost = self._session.usage().cost
            paid = None if cost is None else schema.Cost(amount=cost, currency="USD")
            await self.send(schema.UsageUpdate(used=tokens, size=window, cost=paid))

    async def replay(self) -> None:
        waiting = {it.id: it for it in self._session.pending}
        for block in await transcript(self._session):
            if call := waiting.get(block.key):
                await self.propose(call)
            elif block.kind == "tool":
                fields = content.past_call(self._runtime, block)
                await self._end(block.key, fields.pop("status"), fields)
            elif block.kind in _CHUNKS and not block.folded:
                names = (f"[{name}]" for name in block.attachments if name not in block.text)
                await self.say(block.kind, " ".join([block.text, *names]))
        await self.plan(if_any=True)
        self._last = None
