"""The plugin that allows, asks about or denies calls by a list of rules."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Literal

from qi_core import Ask, Attachment, Context, Deny, Tool, ToolCall, hookimpl
from qi_core.errors import ConfigError
from qi_core.extensions._permissions._rules import Rule, all_allowed

Default = Literal["allow", "ask", "deny"]

_FINAL = " Do not work around it."


class _Permissions:
    __name__ = "permissions"

    def __init__(
        self, allow: list[Rule], ask: list[Rule], deny: list[Rule], default: Default
    ) -> None:
        self._lists = allow, ask, deny
        self._default = default

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Ask | Deny | None:
        allow, ask, deny = ([it for it in rules if it.names(call.name)] for rules in self._lists)
        for rule in deny:
            if await rule.may_cover(call, ctx.workspace):
                return Deny(f"the rule {rule.text} forbids this.{_FINAL}")
        for rule in ask:
            if rule.pattern and await rule.may_cover(call, ctx.workspace):
                return Ask(f"The rule {rule.text} asks.")
        # A rule that asks about a whole tool gives way only to a pattern.
        if await all_allowed([it for it in allow if it.pattern or not ask], call, ctx.workspace):
            return None
        if ask := [rule for rule in ask if not rule.pattern]:
            return Ask(f"The rule {ask[0].text} asks.")
        if await all_allowed(allow, call, ctx.workspace):
            return None
        if self._default == "deny":
            return Deny(f"no rule allows this.{_FINAL}")
        return Ask("No rule allows this.") if allow or self._default == "ask" else None

    @hookimpl(trylast=True)
    async def qi_attach(self, attachments: Sequence[Attachment], ctx: Context) -> list[Attachment]:
        """Leave out the files that `read` could not show without asking."""
        kept = []
        for it in attachments:
            call = ToolCall(id="", name="read", arguments={"path": it.path})
            if it.path and (verdict := await self.qi_check_tool(call, ctx)):
                why = verdict.reason.removesuffix(_FINAL)
                ctx.notify(f"{it.name} is not attached: {why[0].lower()}{why[1:]}")
            else:
                kept.append(it)
        return kept

    @hookimpl
    def qi_instructions(self, tools: Sequence[Tool], ctx: Context) -> None:
        """Add nothing, but tell the user of a rule that a slip has made idle."""
        for rule in (rule for rules in self._lists for rule in rules):
            named = [tool for tool in tools if rule.names(tool.name)]
            known = [name for tool in named for name in tool.parameters.get("properties", ())]
            wanted, choices = (
                (rule.argument, known) if named else (rule.tool, [t.name for t in tools])
            )
            if wanted and wanted not in choices:
                for meant in difflib.get_close_matches(wanted, choices, 1, 0 if named else 0.7):
                    ctx.notify(
                        f"The permission rule {rule.text} matches nothing. Is {meant} meant?"
                    )


def permissions(
    *,
    allow: Iterable[str] = (),
    ask: Iterable[str] = (),
    deny: Iterable[str] = (),
    default: Default = "allow",
) -> object:
    """Return the plugin that guards calls by rules such as `bash(git status)` or `edit(src/**)`.

    A rule is `tool`, `tool(pattern)` or `tool.argument(pattern)`. Anything else raises
    `ConfigError`.

    A rule in `deny` wins. Then come the patterns in `ask`, those in `allow`, whole tools in `ask`,
    and whole tools in `allow`. Any other call gets the `default`; but if its tool has patterns in
    `allow`, it is at least asked about. A file that `read` could not show without asking is not
    attached to a prompt either.
    """
    if default not in ("allow", "ask", "deny"):
        raise ConfigError(f"The default permission is {default!r}. Use allow, ask or deny.")
    if any(isinstance(rules, str) for rules in (allow, ask, deny)):
        raise ConfigError("allow=, ask= and deny= each take a list of rules, not one string.")
    return _Permissions([*map(Rule, allow)], [*map(Rule, ask)], [*map(Rule, deny)], default)
