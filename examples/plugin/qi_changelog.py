"""A plugin to install: `pip install examples/plugin`, and then `qi list` shows it.

It has a setting, a tool, a guard, entries of its own, a slash command and a subcommand.
"""

from qi_core import Context, Deny, Tool, ToolCall, hookimpl, tool
from qi_core.commands import Command, CommandLine, Invocation, Outcome, Subcommand
from qi_core.config import Config, Section
from qi_core.workspaces import locked_file


class Settings(Section):
    """`{"changelog": {"fileName": "NEWS.md"}}`, or QI_CHANGELOG_FILE_NAME=NEWS.md."""

    file_name: str = "CHANGELOG.md"


class Changelog:
    def __init__(self, name: str) -> None:
        self.name = name

    @hookimpl
    def qi_tools(self) -> list[Tool]:
        @tool
        async def log_change(ctx: Context, summary: str) -> str:
            """Add one line to the changelog, for each change that a user would notice."""
            async with locked_file(ctx.workspace, self.name, limit=10_000_000) as before:
                await ctx.workspace.write(self.name, f"- {summary}\n".encode() + (before or b""))
            await ctx.append("changelog", [*(ctx.session.state("changelog") or ()), summary])
            return "Logged."

        return [log_change]

    @hookimpl
    async def qi_check_tool(self, call: ToolCall, ctx: Context) -> Deny | None:
        if call.name != "write" or await ctx.workspace.resolve(call.arguments["path"]) != self.name:
            return None
        return Deny("that would replace the changelog. Use log_change.")

    @hookimpl
    def qi_commands(self) -> list[Command]:
        def changes(call: Invocation) -> Outcome:
            lines = call.session and call.session.state("changelog")
            return Outcome(text="\n".join(lines or ["This session has logged nothing."]))

        return [Command(name="changes", description="What this session logged", function=changes)]

    @hookimpl
    def qi_subcommands(self) -> list[Subcommand]:
        def show(line: CommandLine) -> Outcome:
            if not (file := line.cwd / self.name).exists():
                return Outcome(text=f"There is no {self.name} yet.", failed=True)
            return Outcome(text=file.read_text(encoding="utf-8"))

        return [Subcommand(name="changelog", description="Print the changelog", function=show)]


@hookimpl
def qi_setup(config: Config) -> list[object]:
    return [Changelog(config.read(Settings, "changelog").file_name)]
