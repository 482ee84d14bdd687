"""Makes the API reference from the source. Run it to write docs/api/."""

import ast
import importlib
import re
import sys
from functools import partial
from pathlib import Path

import surface

FOLDER = Path(__file__).parents[2] / "docs" / "api"
_WIDTH = 96
_USES = {
    "__aenter__": "`async with`",
    "__enter__": "`with`",
    "__aiter__": "`async for`",
    "__iter__": "`for`",
    "__getitem__": "`[key]`",
}

_INDEX = """\
# API reference

Each page is made from its module's source, and lists all that is public there. What a release
has stays, as [the promises](../contributing.md#the-two-promises) say.

| Module | What it has |
|---|---|
{rows}
| [Hooks](hooks.md) | What a plugin may implement |
"""


def pages():
    """Return the text of each, by the name of its file."""
    found, rows = {}, []
    for name in surface.modules():
        doc = importlib.import_module(name).__doc__.strip()
        rows.append(f"| [`{name}`]({name}.md) | {doc.splitlines()[0]} |")
        first, _, rest = doc.partition("\n\n")
        parts = [_section(name, item) for item in surface.exports(name).values()]
        index = ", ".join(f"[{export}](#{export.lower()})" for export in surface.exports(name))
        opening = [first, f"```text\n{rest}\n```" if re.match(r"\S.*\n  ", rest) else rest]
        found[f"{name}.md"] = _joined(f"# {name}", *opening, index, *parts)
    about = surface.find("qi_core._hooks.specs", "Specs").doc
    found["hooks.md"] = _joined(
        "# Hooks", about, *(_member("##", hook) for hook in surface.hooks())
    )
    found["README.md"] = _INDEX.format(rows="\n".join(rows))
    return {name: text.rstrip() + "\n" for name, text in found.items()}


def _section(module, item):
    if not item.is_class:
        return _member("##", item)
    if (home := _home(item)) != module:
        return f"## {item.name}\n\nSee [`{home}`]({home}.md#{item.name.lower()})."
    bases = [name for base in item.node.bases if _is_public(item, name := _source(base))]
    heading = f"class {item.name}" + f"({', '.join(bases)})" * bool(bases)
    shown = [member for member in item.members if member.name == "__init__"]
    uses = [_USES[member.name] for member in item.members if member.name in _USES]
    fields = [member for member in item.members if not member.is_function]
    methods = [
        member for member in item.members if member.is_function and not member.name.startswith("__")
    ]
    code = "\n".join([heading + ":" * bool(shown), *(_signature(init, "    ") for init in shown)])
    # A method with no docstring implements a protocol's, and is described there.
    plain = ", ".join(f"`{method.name}`" for method in methods if not method.doc)
    return _joined(
        f"## {item.name}",
        f"```python\n{code}\n```",
        _prose(item.doc),
        uses and f"It works with {', '.join(uses)}.",
        _fields(fields),
        plain and f"It also has {plain}.",
        *(_member("###", method, f"{item.name}.") for method in methods if method.doc),
    )


def _home(item):
    """Of the modules that export a class, the one that describes it."""
    having = [
        candidate
        for candidate in surface.modules()
        if surface.exports(candidate).get(item.name) is item
    ]
    having = having or [
        candidate for candidate in surface.modules() if item.name in surface.exports(candidate)
    ]
    return item.module if item.module in having else having[0]


def _is_public(item, base):
    found = surface.find(item.module, base.partition("[")[0])
    return not found or surface.is_exported(found)


def _member(level, item, owner=""):
    code = f"```python\n{_signature(item)}\n```" if item.is_function else f"`{_source(item.node)}`"
    return _joined(f"{level} {owner}{item.name}", code, _prose(item.doc))


def _signature(item, indent=""):
    node, given = item.node, item.node.args
    defaults = [None] * len(given.posonlyargs + given.args) + given.defaults
    first = [*given.posonlyargs, *given.args]
    argument = partial(_argument, item.module)
    parts = [*map(argument, first, defaults[len(given.defaults) :])]
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    keys = surface.options(item)
    if given.vararg or given.kwonlyargs or keys:
        parts.append("*" + (argument(given.vararg) if given.vararg else ""))
    parts += map(argument, given.kwonlyargs, given.kw_defaults)
    if keys:
        parts += [f"{key.name}: {_source(key.node.annotation)} = ..." for key in keys]
    elif given.kwarg:
        parts.append(f"**{argument(given.kwarg)}")
    parts = [part for part in parts if part not in ("self", "cls")]
    marks = [
        name
        for decorator in node.decorator_list
        if not (name := _source(decorator)).startswith("_")
    ]
    start = "".join(f"{indent}@{mark}\n" for mark in marks)
    opening = f"{indent}{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {item.name}("
    ending = f") -> {_source(node.returns)}"
    if len(line := opening + ", ".join(parts) + ending) <= _WIDTH:
        return start + line
    return start + "\n".join(
        [opening, *(f"{indent}    {part}," for part in parts), indent + ending]
    )


def _argument(module, argument, default=None):
    typed = argument.arg + (f": {_source(argument.annotation)}" if argument.annotation else "")
    return typed + (f" = {_default(module, default)}" if default else "")


def _default(module, node):
    """A constant's name or a factory says nothing to a reader."""
    if isinstance(node, ast.Call) and _source(node.func) in ("attrs.field", "pydantic.Field"):
        given = {keyword.arg: keyword.value for keyword in node.keywords}
        has_factory = given.keys() & {"factory", "default_factory"}
        return (
            _default(module, given["default"]) if "default" in given else "..." * bool(has_factory)
        )
    if isinstance(node, ast.Call) and _source(node.func) in ("_field", "_qi_field"):
        return ""  # a view's field, which has no default
    if re.search(r"\b_?[A-Z_]{2,}\b", text := _source(node)):
        value = eval(text, vars(sys.modules[module]))
        return repr(value) if isinstance(value, int | str | tuple) else "..."
    return "..." if "Factory" in text else text


def _fields(fields):
    rows = []
    for field in fields:
        kind = getattr(field.node, "annotation", None) or getattr(field.node, "returns", None)
        value = getattr(field.node, "value", None)
        is_own = value is not None and "self" not in _source(field.node).partition("=")[0]
        cells = [
            field.name,
            _source(kind) if kind else "",
            _default(field.module, value) if is_own else "",
        ]
        code = [f"`{_cell(text)}`" if text else "" for text in cells]
        rows.append(f"| {' | '.join([*code, _cell(field.doc)])} |")
    return "\n".join(["| Field | Type | Default | |", "|---|---|---|---|", *rows]) * bool(rows)


def _source(node):
    text = ast.unparse(node)
    is_quoted = isinstance(node, ast.Constant) and re.match(r"'(\w+ \||[A-Z]\w+[\[' ])", text)
    return re.sub(r"^Annotated\[(Literal\[.*?\]).*", r"\1", node.value if is_quoted else text)


def _cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def _prose(doc):
    """Turn a docstring's `Args:` into a list."""
    before, mark, rest = doc.partition("Args:\n")
    listed, _, after = rest.partition("\n\n")
    items = [paragraph.split(":", 1) for paragraph in re.split(r"(?m)^    (?=\S)", listed)[1:]]
    lines = [
        f"- `{names.replace(', ', '`, `')}`: {' '.join(text.split())}" for names, text in items
    ]
    return _joined(before.strip(), "\n".join(lines), after) if mark else doc


def _joined(*parts):
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
