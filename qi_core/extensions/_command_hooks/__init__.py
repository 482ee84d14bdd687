"""The plugin that runs the user's shell commands at eight points of a session."""

import asyncio
import json
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

import attrs

from qi_core import Context, Deny, Stop, Tool, ToolCall, ToolResult, hookimpl
from qi_core.config import Config, Layer
from qi_core.errors import ConfigError
from qi_core.extensions._command_hooks.protocol import Declared, Event, Failure, Hook, Occasion
from qi_core.extensions._shared.background import SharedLifespan
from qi_core.extensions._shared.programs import PROJECT_VARIABLE
from qi_core.extensions._shared.tool_names import misspelt_tool

_ENDED_AT_ONCE = 16
_SELF_PLACED = re.compile(rf"^[/~]|{PROJECT_VARIABLE}")


@attrs.define
class _Verdict:
    """What the hooks of one event came to. Each sees what those before it have changed."""

    fields: dict[str, Any]
    blocked: str | None = None


class _CommandHooks:
    __name__ = "command_hooks"

    def __init__(
        self, hooks: Sequence[Hook], env: Mapping[str, str], mask: Callable[[str], str]
    ) -> None:
        self.hook_timeout = sum(it.declared.timeout_ms / 1000 + 3 for it in hooks)
        self.notices: list[str] = []
        self._hooks = hooks
        self._env = env
        self._mask = mask
        self._started: dict[str, Occasion] = {}
        self._sharing = SharedLifespan(end=self._close, forget=self._started.clear)
        self._facts = weakref.WeakKeyDictionary[Context, dict[str, str]]()
        """What hooks have appended to the context, by turn."""

    @hookimpl
    def qi_notices(self, tools: Sequence[Tool]) -> list[str]:
        """Stop the start if a slip has left a matcher with nothing to match."""
        names = [tool.name for tool in tools]
        for hook in self._hooks:
            for given in hook.declared.matcher.names:
                if meant := misspelt_tool(given, names):
                    raise ConfigError(
                        f"The matcher of the hook {hook.name} in {hook.layer.source} has {given}, "
                        f"which is no tool. Did you mean {meant}? If it is for a tool that is "
                        f"absent here, write it as ^{given}$."
                    )
        return self.notices

    @hookimpl
    def qi_lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._sharing.lifespan()

    async def _close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.hook_timeout), asyncio.TaskGroup() as tasks:
                for _ in range(min(len(self._started), _ENDED_AT_ONCE)):
                    tasks.create_task(self._end_sessions())

    async def _end_sessions(self) -> None:
        while self._started:
            _, occasion = self._started.popitem()
            for hook in (it for it in self._hooks if it.event == "session_end"):
                await hook.ask(occasion, {}, self._env)

    @hookimpl
    async def qi_input(self, prompt: str, ctx: Context) -> str | Stop:
        if blocked := await self._start(ctx):
            return Stop(blocked)
        event: Event = "subagent_start" if ctx.assignment else "user_prompt_submit"
        verdict = await self._fire(event, ctx, prompt=prompt)
        return Stop(verdict.blocked) if verdict.blocked else str(verdict.fields["prompt"])

    @hookimpl
    async def qi_check_step(self, ctx: Context) -> Stop | None:
        """A resumed turn has no prompt, and its session starts here."""
        return Stop(blocked) if (blocked := await self._start(ctx)) else None

    @hookimpl(trylast=True)
    async def qi_tool_arguments(self, call: ToolCall, ctx: Context) -> Mapping[str, Any] | Deny:
        verdict = await self._fire("pre_tool_use", ctx, tool=_described(call))
        return Deny(verdict.blocked) if verdict.blocked else dict(verdict.fields["tool"]["input"])

    @hookimpl
    async def qi_tool_result(self, call: ToolCall, result: ToolResult, ctx: Context) -> ToolResult:
        tool = {**_described(call), "output": result.text, "isError": bool(result.error)}
        verdict = await self._fire("post_tool_use", ctx, tool=tool)
        if verdict.blocked:
            text = f"The call ran, but its result is withheld. {verdict.blocked}"
            return ToolResult(text, error="denied")
        return attrs.evolve(result, text=verdict.fields["tool"]["output"])

    @hookimpl
    async def qi_turn_end(self, text: str, ctx: Context) -> Stop | None:
        verdict = None if ctx.assignment else await self._fire("stop", ctx, text=text)
        return Stop(verdict.blocked) if verdict and verdict.blocked else None

    @hookimpl
    async def qi_subagent_stop(self, report: str, status: str, ctx: Context) -> Stop | None:
        text, whole = report[: ctx.limits.report_chars], len(report)
        cut = whole > len(text)
        q_codes = {"finalTextPreview" if cut else "finalText": text, "resultTruncated": cut}
        verdict = await self._fire(
            "subagent_stop", ctx, text=text, originalChars=whole, status=status, **q_codes
        )
        return Stop(verdict.blocked) if verdict.blocked else None

    @hookimpl
    def qi_context(self, ctx: Context) -> Mapping[str, str]:
        return dict(self._facts.get(ctx, {}))

    async def _start(self, ctx: Context) -> str | None:
        if ctx.assignment or ctx.session.id in self._started:
            return None
        verdict = await self._fire("session_start", ctx)
        if not verdict.blocked:
            self._started[ctx.session.id] = _occasion(ctx, self._mask)
        return verdict.blocked

    async def _fire(self, event: Event, ctx: Context, **fields: Any) -> _Verdict:
        tool = fields.get("tool")
        for hook in self._hooks:
            if hook.event != event or (tool and not hook.declared.matcher.matches(tool["name"])):
                continue
            occasion = _occasion(ctx, lambda text: ctx.mask(self._mask(text)))
            answer = await hook.ask(occasion, fields, self._env)
            said = occasion.mask(answer.reason or answer.message or "")
            decision = {"hook": hook.name, "hookEvent": event, "action": answer.action}
            about = {"toolCallId": tool["toolCallId"]} if tool else {}
            ctx.emit("hook.decision", decision | about, text=said or None)
            if answer.action == "block":
                if tool and isinstance(answer, Failure):  # or only the model would hear of it
                    ctx.notify(f"The hook {hook.name} failed, which blocks {tool['name']}. {said}")
                return _Verdict(fields, f"The hook {hook.name} blocked this. {said}".strip())
            if said or answer.action == "warn":
                ctx.notify(f"The hook {hook.name}: {said or 'a warning, with no message.'}")
            if answer.action != "modify":
                continue
            if answer.append_context:
                facts = self._facts.setdefault(ctx, {})
                facts[f"hook {hook.name}"] = occasion.mask(answer.append_context)
            if answer.prompt and "prompt" in fields:
                fields["prompt"] = answer.prompt
            if tool and answer.input is not None:
                tool["input"] = answer.input
            if tool and (output := answer.output) is not None:
                tool["output"] = output if isinstance(output, str) else json.dumps(output)
        return _Verdict(fields)


def _occasion(ctx: Context, mask: Callable[[str], str]) -> Occasion:
    agent: dict[str, Any] = {"kind": "main"}
    if work := ctx.assignment:
        agent = {
            "kind": "subagent",
            "type": work.data.get("type"),
            "title": work.title,
            "name": work.name,
            "parentSessionId": ctx.subagents.session.id,
        }
    return Occasion(ctx.session.id, ctx.workspace.root, agent, mask)


def _described(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "toolCallId": call.id, "input": dict(call.arguments)}


def _declared(layer: Layer, folder: Path | None) -> list[Hook]:
    return [
        Hook(event, it.name or f"{event}[{number}] of {layer.scope}", it, layer, folder)
        for event, hooks in layer.read(dict[Event, list[Declared]], "hooks").items()
        for number, it in enumerate(hooks)
    ]


def command_hooks(
    hooks: Mapping[str, Sequence[Mapping[str, Any]]], *, env: Mapping[str, str] | None = None
) -> object:
    """Return the plugin that runs shell commands at points of a session, which they may block.

    `hooks` is written as the setting of that name: `{"pre_tool_use": [{"command": "..."}]}`. An
    unknown event or key raises `ConfigError`. The commands run on this machine, outside any
    sandbox, in the root of the turn's workspace, and get PATH, HOME, LANG and `env`.
    """
    layer = Layer(scope="flag", source="command_hooks()", folder=Path(), data={"hooks": hooks})
    return _CommandHooks(_declared(layer, None), env or {}, str)


@hookimpl
def qi_setup(config: Config) -> list[object]:
    hooks = []
    for layer in config.layers("hooks"):
        folder = config.working_folder(layer)
        follows_workspace = folder == config.cwd and layer.scope != "project"
        hooks += _declared(layer, None if follows_workspace else folder)
    plugin = _CommandHooks(
        hooks, {**os.environ, PROJECT_VARIABLE: str(config.project)}, config.mask
    )
    apart = (it for it in hooks if it.folder not in (None, config.project))
    if moved := [it.name for it in apart if not _SELF_PLACED.search(it.declared.command)]:
        plugin.notices.append(
            f"These hooks start outside the project, since it is not trusted: {', '.join(moved)}. "
            f'Begin their commands with a whole path or cd "${PROJECT_VARIABLE}", or /trust it.'
        )
    return [plugin] if hooks else []
