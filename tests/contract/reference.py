"""Build the API reference from the source. Run this script to write docs/api/."""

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
    """Return the text of each page, by the name of its file."""
    texts = {}
    index_rows = []
    for module in surface.modules():
        doc = importlib.import_module(module).__doc__.strip()
        index_rows.append(f"| [`{module}`]({module}.md) | {doc.splitlines()[0]} |")
        summary, _, details = doc.partition("\n\n")
        if re.match(r"\S.*\n  ", details):  # An indented tree must keep its layout.
            details = f"```text\n{details}\n```"
        exports = surface.exports(module)
        contents = ", ".join(f"[{name}](#{name.lower()})" for name in exports)
        sections = [_section(module, item) for item in exports.values()]
        texts[f"{module}.md"] = _paragraphs(f"# {module}", summary, details, contents, *sections)
    introduction = surface.find("qi_core._hooks.specs", "Specs").doc
    hooks = [_member("##", hook) for hook in surface.hooks()]
    texts["hooks.md"] = _paragraphs("# Hooks", introduction, *hooks)
    texts["README.md"] = _INDEX.format(rows="\n".join(index_rows))
    return {name: text.rstrip() + "\n" for name, text in texts.items()}


def _section(module, item):
    """Return the section for one export on a module's page."""
    if not item.is_class:
        return _member("##", item)
    home = _home_module(item)
    if home != module:
        return f"## {item.name}\n\nSee [`{home}`]({home}.md#{item.name.lower()})."
    fields = [member for member in item.members if not member.is_function]
    methods = [
        member for member in item.members if member.is_function and not member.name.startswith("__")
    ]
    parts = [f"## {item.name}", f"```python\n{_class_header(item)}\n```", _prose(item.doc)]
    if uses := [_USES[member.name] for member in item.members if member.name in _USES]:
        parts.append(f"It works with {', '.join(uses)}.")
    parts.append(_field_table(fields))
    # A method with no docstring implements a method of a protocol, and is described there.
    if undocumented := [f"`{method.name}`" for method in methods if not method.doc]:
        parts.append(f"It also has {', '.join(undocumented)}.")
    parts += [_member("###", method, f"{item.name}.") for method in methods if method.doc]
    return _paragraphs(*parts)


def _class_header(item):
    """Return a class's `class` line, and the signature of its constructor if that is public."""
    header = f"class {item.name}"
    if bases := [base for base in map(_source, item.node.bases) if _is_public_base(item, base)]:
        header += f"({', '.join(bases)})"
    for member in item.members:
        if member.name == "__init__":
            header += ":\n" + _signature(member, "    ")
    return header


def _home_module(item):
    """Return the module whose page describes a class, of the modules that export the class."""
    modules = surface.modules()
    exporters = [module for module in modules if surface.exports(module).get(item.name) is item]
    if not exporters:
        exporters = [module for module in modules if item.name in surface.exports(module)]
    return item.module if item.module in exporters else exporters[0]


def _is_public_base(item, base):
    """Return whether a base class is exported, or comes from outside this project."""
    definition = surface.find(item.module, base.partition("[")[0])
    return not definition or surface.is_exported(definition)


def _member(level, item, owner=""):
    """Return the heading, the code and the docstring of a function, a constant or a type alias."""
    code = f"```python\n{_signature(item)}\n```" if item.is_function else f"`{_source(item.node)}`"
    return _paragraphs(f"{level} {owner}{item.name}", code, _prose(item.doc))


def _signature(item, indent=""):
    """Return a function's public decorators and its signature, on one line if that fits."""
    node = item.node
    decorators = [name for name in map(_source, node.decorator_list) if not name.startswith("_")]
    lines = [f"{indent}@{name}" for name in decorators]
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    opening = f"{indent}{keyword} {item.name}("
    ending = f") -> {_source(node.returns)}"
    parameters = _parameters(item)
    one_line = opening + ", ".join(parameters) + ending
    if len(one_line) <= _WIDTH:
        lines.append(one_line)
    else:
        lines.append(opening)
        lines += [f"{indent}    {parameter}," for parameter in parameters]
        lines.append(indent + ending)
    return "\n".join(lines)


def _parameters(item):
    """Return the text of each parameter of a function. `**options` is spelt out as its keys."""
    arguments = item.node.args
    format_argument = partial(_argument, item.module)
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parts = list(map(format_argument, positional, defaults))
    if arguments.posonlyargs:
        parts.insert(len(arguments.posonlyargs), "/")
    keys = surface.options(item)
    if arguments.vararg:
        parts.append(f"*{format_argument(arguments.vararg)}")
    elif arguments.kwonlyargs or keys:
        parts.append("*")
    parts += map(format_argument, arguments.kwonlyargs, arguments.kw_defaults)
    if keys:
        parts += [f"{key.name}: {_source(key.node.annotation)} = ..." for key in keys]
    elif arguments.kwarg:
        parts.append(f"**{format_argument(arguments.kwarg)}")
    return [part for part in parts if part not in ("self", "cls")]


def _argument(module, argument, default=None):
    text = argument.arg
    if argument.annotation:
        text += f": {_source(argument.annotation)}"
    if default:
        text += f" = {_default(module, default)}"
    return text


def _default(module, node):
    """Return a default as the reference shows it.

    The name of a constant or a factory would tell a reader nothing. So a simple constant is shown
    as its value, and any other constant or a factory as `...`.
    """
    if isinstance(node, ast.Call) and _source(node.func) in ("attrs.field", "pydantic.Field"):
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        if "default" in keywords:
            return _default(module, keywords["default"])
        return "..." if keywords.keys() & {"factory", "default_factory"} else ""
    if isinstance(node, ast.Call) and _source(node.func) in ("_field", "_own_field"):
        return ""  # The field of an entry view has no default.
    text = _source(node)
    if re.search(r"\b_?[A-Z_]{2,}\b", text):
        value = eval(text, vars(sys.modules[module]))
        return repr(value) if isinstance(value, int | str | tuple) else "..."
    return "..." if "Factory" in text else text


def _field_table(fields):
    """Return the table of a class's fields and properties, or "" if the class has none."""
    if not fields:
        return ""
    rows = ["| Field | Type | Default | |", "|---|---|---|---|"]
    for field in fields:
        annotation = getattr(field.node, "annotation", None) or getattr(field.node, "returns", None)
        value = getattr(field.node, "value", None)
        # What a constructor assigns to `self.name` is not a default.
        has_default = value is not None and "self" not in _source(field.node).partition("=")[0]
        cells = [
            field.name,
            _source(annotation) if annotation else "",
            _default(field.module, value) if has_default else "",
        ]
        code = [f"`{_cell(text)}`" if text else "" for text in cells]
        rows.append(f"| {' | '.join([*code, _cell(field.doc)])} |")
    return "\n".join(rows)


def _source(node):
    """Return a node's code, without the quotes of a type or the `Annotated` around a `Literal`."""
    text = ast.unparse(node)
    if isinstance(node, ast.Constant) and re.match(r"'(\w+ \||[A-Z]\w+[\[' ])", text):
        text = node.value
    return re.sub(r"^Annotated\[(Literal\[.*?\]).*", r"\1", text)


def _cell(text):
    """Return text on one line, escaped for a cell of a Markdown table."""
    return " ".join(text.split()).replace("|", "\\|")


def _prose(doc):
    """Return a docstring as Markdown, with its `Args:` section turned into a list."""
    before, heading, rest = doc.partition("Args:\n")
    if not heading:
        return doc
    section, _, after = rest.partition("\n\n")
    lines = []
    for argument in re.split(r"(?m)^    (?=\S)", section)[1:]:
        names, description = argument.split(":", 1)
        lines.append(f"- `{names.replace(', ', '`, `')}`: {' '.join(description.split())}")
    return _paragraphs(before.strip(), "\n".join(lines), after)


def _paragraphs(*parts):
    """Join the parts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
