"""The plugin that allows, asks about or denies calls by a list of rules."""

from collections.abc import Iterable, Sequence
from typing import Literal

from qi_core import Ask, Attachment, Context, Deny, Tool, ToolCall, Workspace, hookimpl
from qi_core.errors import ConfigError
from qi_core.extensions._permissions.rules import Rule, all_allowed, changes
from qi_core.extensions._shared.tool_names import is_unknown_tool, matches_name, misspelt_tool

Default = Literal["allow", "ask", "deny"]

_FINAL = " Do not work around it."
_IDLE = (
    "The permission rule {} names no tool that is here, so it guards nothing. Correct it, or write "
    "its name as {}* if the tool comes later."
)


class _Permissions:
    __name__ = "permissions"

    def __init__(
        self, allow: list[Rule], ask: list[Rule], deny: list[Rule], default: Default
    ) -> None:
        self._lists = allow, ask, deny
        self._rules = [*allow, *ask, *deny]
        self._default = default
        self._checked: Sequence[Tool] = ()
        self._idle: list[str] = []
        """A notice for each pattern that denies or asks, and is for no tool."""
        self._tool_names: set[str] = set()
        """Those of every runtime that has this plugin."""
        self._withheld: dict[str, str] = {}
        """The tools that turned up later with a rule that cannot match, and a notice for each."""

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Ask | Deny | None:
        allow, ask, deny = self._lists
        workspace = ctx.workspace
        if rule := await _first_match(deny, call, workspace):
            return Deny(f"the rule {rule.text} forbids this.{_FINAL}")
        if rule := await _first_match([rule for rule in ask if rule.pattern], call, workspace):
            return Ask(f"The rule {rule.text} asks.")
        own = [rule for rule in allow if self._grants(rule, call.name)]
        # A rule that asks about a whole tool gives way only to a pattern.
        if await all_allowed([rule for rule in own if rule.pattern], call, workspace):
            return None
        if rule := await _first_match([rule for rule in ask if not rule.pattern], call, workspace):
            return Ask(f"The rule {rule.text} asks.")
        if any(not rule.pattern for rule in own):
            return None
        if self._default == "deny":
            return Deny(f"no rule allows this.{_FINAL}")
        if self._default == "ask" or await _is_out_of_bounds(allow, own, call, workspace):
            return Ask("No rule allows this.")
        return None

    def _grants(self, rule: Rule, tool: str) -> bool:
        """To allow a tool of the host's that is named `shell` is not to allow `bash`."""
        if rule.tool in self._tool_names:
            return matches_name(tool, rule.tool)
        return rule.names(tool)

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
    def qi_notices(self, tools: Sequence[Tool]) -> list[str]:
        if tools is not self._checked:
            self._check_rules(tools)
            self._checked = tools
        return [*self._withheld.values(), *self._idle]

    def _check_rules(self, tools: Sequence[Tool]) -> None:
        """Stop the start if a slip has left a rule with nothing to match."""
        names = [tool.name for tool in tools]
        self._tool_names.update(name.lower() for name in names)
        for rule in self._rules:
            if meant := misspelt_tool(rule.tool, names):
                raise ConfigError(
                    f"The permission rule {rule.text} names no tool. Did you mean {meant}? "
                    f"If it is for a tool that is absent here, write its name as {rule.tool}*."
                )
            if problem := rule.wrong_argument(tools):
                raise ConfigError(problem)
        _, ask, deny = self._lists
        idle = (
            rule for rule in (*deny, *ask) if rule.pattern and is_unknown_tool(rule.tool, names)
        )
        self._idle = [_IDLE.format(rule.text, rule.tool) for rule in idle]

    @hookimpl
    def qi_offer_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        """Withhold a tool that was unknown at the start, if its own rule cannot match it."""
        for tool in tools:
            if tool.name.lower() not in self._tool_names:
                own = (rule for rule in self._rules if rule.tool == tool.name.lower())
                if problem := next(filter(None, (rule.wrong_argument([tool]) for rule in own)), ""):
                    self._withheld[tool.name] = f"The tool {tool.name} is left out. {problem}"
        return [tool for tool in tools if tool.name not in self._withheld]


async def _first_match(rules: Sequence[Rule], call: ToolCall, workspace: Workspace) -> Rule | None:
    """Return the first rule that may cover the call, or a change that it makes."""
    for rule in rules:
        subjects = [call] if rule.names(call.name) else []
        for subject in [*subjects, *(changes(call) if rule.on_changes else ())]:
            if await rule.may_cover(subject, workspace):
                return rule
    return None


async def _is_out_of_bounds(
    allow: Sequence[Rule], own: Sequence[Rule], call: ToolCall, workspace: Workspace
) -> bool:
    """Whether patterns in `allow` set bounds to this call, and it is not within them."""
    on_changes, changed = [rule for rule in allow if rule.on_changes], changes(call)
    if not (on_changes and changed):
        return bool(own)
    return not all([await all_allowed(on_changes, change, workspace) for change in changed])


def permissions(
    *,
    allow: Iterable[str] = (),
    ask: Iterable[str] = (),
    deny: Iterable[str] = (),
    default: Default = "allow",
) -> object:
    """Return the plugin that guards calls by rules such as `bash(git status)` or `edit(src/**)`.

    A rule is `tool`, `tool(pattern)` or `tool.argument(pattern)`. Anything else raises
    `ConfigError`, and so does the start of a runtime if a rule misspells a tool or an argument.
    A rule on a path for `edit` or `write` binds both.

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
