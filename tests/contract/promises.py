"""All that a program may rely on, as a set of facts for each name.

`python tests/contract/promises.py` adds what is new to tests/data/promises.txt, and refuses a
break. With `--print` it only prints them.
"""

import argparse
import ast
import asyncio
import contextlib
import inspect
import io
import os
import re
import sys
import tempfile
import tomllib
import typing
from pathlib import Path
from unittest import mock

import attrs
import surface

import qi_cli
from qi_cli._arguments import _parse_subcommand
from qi_core import load_runtime, run_subcommand
from qi_core._conversation.pruning import RECALL, recall_tool
from qi_core.chat import Chat, View
from qi_core.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
FILE = ROOT / "tests/data/promises.txt"
_SUBCOMMANDS = "exec acp worker audit dashboard eval init config auth sessions list doctor update"


def parse(text):
    rows = (line.partition(":") for line in text.splitlines() if line.strip())
    return {name: facts.split() for name, _, facts in rows}


def breaks(pinned, now):
    """Yield what would stop a program that was written against `pinned`."""
    for name, facts in pinned.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        # What had to be given may become optional.
        lost = (fact for fact in facts if not {fact, fact.rstrip("!")} & {*now[name]})
        yield from (f"{name} has lost {fact}" for fact in lost)
        added = (fact for fact in now[name] if fact not in facts)
        yield from (
            f"{name} needs {fact}" for fact in added if fact.endswith("!") or fact == "async"
        )


def _arguments(function):
    """`0@name` may go by position, and `name!` must be given."""
    given = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    for number, parameter in enumerate(given):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield "*" if parameter.kind == parameter.VAR_POSITIONAL else "**"
        else:
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{number}@"
            name = "" if parameter.kind == parameter.POSITIONAL_ONLY else parameter.name
            yield place + name + "!" * (parameter.default is parameter.empty)


def _choices(name, item):
    """The values of a field or an argument whose type is a `Literal` that has no name."""
    for node in ast.walk(item.node.args) if item.is_function else [item.node]:
        for part in ast.walk(getattr(node, "annotation", None) or ast.Pass()):
            if isinstance(part, ast.Subscript) and ast.unparse(part.value) == "Literal":
                values = (
                    child for child in ast.walk(part.slice) if isinstance(child, ast.Constant)
                )
                place = f"{name}({node.arg})" if item.is_function else name
                yield place, [str(constant.value) for constant in values]


def _of_item(name, item, value):
    yield from _choices(name, item)
    if item.is_function:
        facts = ["async"] * isinstance(item.node, ast.AsyncFunctionDef) + [*_arguments(value)]
        if keys := surface.options(item):
            facts = [*facts[:-1], *(key.name for key in keys)]
        yield name, facts
    elif item.is_class:
        yield from _of_class(name, item, value)
    else:
        is_choice = typing.get_origin(value) is typing.Literal
        yield name, [*typing.get_args(value)] if is_choice else []


def _of_class(name, item, value):
    ours = (base for base in value.__mro__[1:] if base.__module__ in surface.modules())
    facts = [f"<{base.__name__}" for base in ours]
    # Whoever implements a protocol must have each member, and take each argument. Only the
    # library implements Subagents.
    needed = "!" * (getattr(value, "_is_protocol", False) and item.name != "Subagents")
    facts += [
        f".{member.name}{needed}" for member in item.members if needed or not member.is_function
    ]
    facts += [f"kind={value.kind}"] if isinstance(getattr(value, "kind", None), str) else []
    yield name, facts
    fields = attrs.fields(value) if attrs.has(value) else ()
    if fields and not any(field.init and field.name.startswith("_") for field in fields):
        yield f"{name}.__init__", [*_arguments(value.__init__)]
    for member in (candidate for candidate in item.members if not candidate.is_function):
        yield from _choices(f"{name}.{member.name}", member)
    for member in (candidate for candidate in item.members if candidate.is_function):
        for method, facts in _of_item(f"{name}.{member.name}", member, getattr(value, member.name)):
            yield method, [f"{fact.rstrip('!')}!" for fact in facts] if needed else facts


def _of_library():
    for module in surface.modules():
        for name, item in surface.exports(module).items():
            yield from _of_item(f"{module}.{name}", item, item.value)
    for item in surface.hooks():
        yield f"hook {item.name}", [argument.arg for argument in item.node.args.args[1:]]


def _endings(action):
    return [""] if action.nargs == 0 else [f"={choice}" for choice in action.choices or [""]]


def _source_of(package):
    return "".join(path.read_text() for path in sorted(ROOT.glob(f"{package}/**/*.py")))


def _of_formats():
    """The types of entries that the manual describes, as the source spells them."""
    source = _source_of("qi_core")
    described = {*re.findall(r"`(?:qi_core\.)?(\w+)", (ROOT / "docs/format.md").read_text())}
    return sorted(described.intersection(re.findall(r'"qi_core\.(\w+)\.?"', source)))


def _of_flags():
    """Ask each subcommand for its help, and look at the parsers that it uses."""
    parsers, format_help = [], argparse.ArgumentParser.format_help

    def flags(name, parser):
        actions = [action for action in parser._actions if action.dest != "help"]
        yield (
            name,
            [
                k + end
                for option in actions
                for k in option.option_strings
                for end in _endings(option)
            ],
        )
        for action in (candidate for candidate in actions if isinstance(candidate.choices, dict)):
            if not action.option_strings:
                for word, inner in action.choices.items():
                    yield from flags(f"{name} {word}", inner)

    def note(parser):
        parsers.append(parser)
        return format_help(parser)

    for words in (["qi"], *(["qi", subcommand] for subcommand in _SUBCOMMANDS.split())):
        with (
            mock.patch.object(argparse.ArgumentParser, "format_help", note),
            mock.patch.object(sys, "argv", [*words, "--help"]),
            contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())),
            contextlib.suppress(SystemExit),
        ):
            qi_cli.main()
        yield from flags(" ".join(words), parsers.pop())


def _shared_flags(flags):
    """Try which of `qi`'s flags it takes for a subcommand too, since no parser has that list."""
    for flag in [*flags, "--json"]:
        found = _parse_subcommand([*flag.replace("=", " x").split(), "sessions"])
        if found and found.subcommand == ["sessions"]:
            yield flag


async def _commands_of_chat(options):
    """Return the slash commands that a chat completes: its own, and those of the plugins."""
    chat = Chat(mock.create_autospec(View, instance=True), options=options)
    running = asyncio.create_task(chat.run())
    await chat.idle()
    _, completions = await chat.complete("/")
    chat.submit("/quit", typed=False)
    await running
    return [option.label for option in completions]


async def _of_runtime():
    """Those that are off by default are turned on, with addresses that nothing calls."""
    settings = {"agentTeams": True, "gitlabKb": {"url": "http://127.0.0.1:9/a/b", "token": "t"}}
    options = {"settings": settings, "variables": {"TAVILY_API_KEY": "t"}}
    Path(".qi/skills/any").mkdir(parents=True)  # or there is no tool to load one
    Path(".qi/skills/any/SKILL.md").write_text("Anything.")
    options |= {"model": ScriptedModel(), "trust": True}
    commands = await _commands_of_chat(options)
    async with load_runtime(**options) as runtime:
        found = {f"command {name}": [] for name in commands if not name.endswith("any")}
        offered = {tool.name: tool for tool in (await runtime.preview()).tools}
        tools = {**runtime._state.toolset.tools, **offered, RECALL: recall_tool(None)}
        for name, tool in tools.items():
            keys, needed = (tool.parameters.get(key, ()) for key in ("properties", "required"))
            found[f"tool {name}"] = [key + "!" * (key in needed) for key in keys]
        return found


def current():
    """This takes over the process: its folder, its variables and its signals."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ |= {"HOME": folder, "QI_AGENT_HOME": f"{folder}/agent"}
        found = {**dict(_of_library()), **dict(_of_flags()), **asyncio.run(_of_runtime())}
        keys = run_subcommand(["config", "--keys"], None).data
        found |= {f"setting {key}": [variable] for key, variable in keys.items()}
        plugins = run_subcommand(["list"], None).data
        found["plugins"] = [plugin["name"] for plugin in plugins if plugin["from"] == "built in"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found |= {"extras": [*project["optional-dependencies"]], "stored": _of_formats()}
    found["qi COMMAND"] = [*_shared_flags(found["qi"])]
    found["dashboard"] = re.findall(r'\broute\("(.*?)"', _source_of("qi_cli"))
    return "".join(" ".join([f"{name}:", *found[name]]) + "\n" for name in sorted(found))


if __name__ == "__main__":
    text = current()
    if sys.argv[1:] == ["--print"]:
        print(text, end="")
    elif broken := [*breaks(parse(FILE.read_text()), parse(text))]:
        sys.exit("\n".join(["That would break programs:", *broken]))
    else:
        FILE.write_text(text)
