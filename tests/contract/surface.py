"""The library's public surface as its source has it, for the pins and for the API reference."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import sys
from dataclasses import dataclass, field

import qi_core
from qi_core._hooks.specs import Specs

_PROTOCOLS = {"__init__", "__aenter__", "__enter__", "__aiter__", "__iter__", "__getitem__"}
_HANDED_OUT = {"Entry", "Job", "Run", "Session"}
"""A program gets these from the library. Their constructors are private."""


@dataclass
class Item:
    """A class, a function, a field or an alias of a type."""

    name: str
    node: ast.AST
    module: str
    doc: str = ""
    members: list["Item"] = field(default_factory=list)

    @property
    def value(self):
        return getattr(sys.modules[self.module], self.name)

    @property
    def is_class(self):
        return isinstance(self.node, ast.ClassDef)

    @property
    def is_function(self):
        decorators = map(ast.unparse, getattr(self.node, "decorator_list", ()))
        is_def = isinstance(self.node, ast.FunctionDef | ast.AsyncFunctionDef)
        return is_def and not any(decorator.endswith("property") for decorator in decorators)


def options(item):
    """Return the keys that a function takes through `**options: Unpack[...]`."""
    rest = item.node.args.kwarg
    if rest and (found := re.fullmatch(r"Unpack\[(\w+)\]", ast.unparse(rest.annotation))):
        return _keys(find(item.module, found[1]))
    return None


def _keys(typed_dict):
    """Return a TypedDict's keys, those of its bases first."""
    bases = (find(typed_dict.module, ast.unparse(base)) for base in typed_dict.node.bases)
    inherited = [key for base in bases if base for key in _keys(base)]
    return [*{key.name: key for key in [*inherited, *typed_dict.members]}.values()]


def modules():
    found = (info.name for info in pkgutil.walk_packages(qi_core.__path__, "qi_core."))
    return ["qi_core", *(name for name in found if "._" not in name)]


def exports(module):
    """Return the items that a public module offers, by name."""
    imported = importlib.import_module(module)
    for name in imported.__all__:
        getattr(imported, name)  # some are imported only now
    return {name: find(module, name) for name in sorted(imported.__all__)}


def hooks():
    return find(Specs.__module__, Specs.__name__).members


def reached():
    """Return the aliases and classes that public signatures name, and that no module exports."""
    waiting = [export for module in modules() for export in exports(module).values()]
    seen, found = {(export.module, export.name) for export in waiting}, {}
    waiting += hooks()
    while waiting:
        waiting += (item := waiting.pop()).members
        for name in _names_in_types(item.node):
            other = find(item.module, name)
            if other and _is_type(other) and (other.module, other.name) not in seen:
                seen.add((other.module, other.name))
                waiting.append(found.setdefault(other.name, other))
    return dict(sorted(found.items()))


@functools.cache
def find(module, name):
    """Follow a module's imports to a name's definition. None if that is not in this project."""
    if not module.startswith("qi_core"):
        return None
    tree = _parsed(module)
    if item := _defined(tree.body, module).get(name):
        return _with_members(item) if isinstance(item.node, ast.ClassDef) else item
    for node in (
        statement for statement in ast.walk(tree) if isinstance(statement, ast.ImportFrom)
    ):
        for alias in (
            imported for imported in node.names if (imported.asname or imported.name) == name
        ):
            return find(node.module, alias.name)
    return None


@functools.cache
def _parsed(module):
    return ast.parse(inspect.getsource(importlib.import_module(module)))


def _defined(body, module):
    found = {}
    for node, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            if not any(
                ast.unparse(decorator).endswith(".setter") for decorator in node.decorator_list
            ):
                found[node.name] = Item(node.name, node, module, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name = ast.unparse(target).removeprefix("self.")
            said = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            doc = inspect.cleandoc(after.value.value) if said else ""
            if name.isidentifier():
                found[name] = Item(name, node, module, doc)
    return found


def _with_members(item):
    """Those of a private base count as its own."""
    members = {}
    for base in item.node.bases:
        name = ast.unparse(base).partition("[")[0]
        if (parent := find(item.module, name)) and not is_exported(parent):
            members |= {inherited.name: inherited for inherited in parent.members}
    own = _defined(item.node.body, item.module)
    if init := own.get("__init__"):
        known = _defined(init.node.body, item.module)
        arguments = {
            argument.arg: argument
            for argument in ast.walk(init.node.args)
            if isinstance(argument, ast.arg)
        }
        for attribute in filter(_is_set_on_self, ast.walk(init.node)):
            member = members[attribute.attr] = known.get(attribute.attr) or Item(
                attribute.attr, attribute, item.module
            )
            if not isinstance(member.node, ast.AnnAssign):  # its argument has the type
                member.node = arguments.get(attribute.attr, member.node)
    members |= own
    if item.name in _HANDED_OUT:
        del members["__init__"]
    item.members = [
        member
        for name, member in members.items()
        if name in _PROTOCOLS
        or not name.startswith(("_", "qi_", "model_config", "model_post"))
        or item.name == Specs.__name__
    ]
    return item


def _is_set_on_self(node):
    is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_set and ast.unparse(node.value) == "self"


def _is_type(item):
    is_alias = isinstance(getattr(item.node, "value", None), ast.Subscript | ast.BinOp)
    return is_alias or isinstance(item.node, ast.ClassDef)


def is_exported(item):
    public = map(importlib.import_module, modules())
    return any(
        item.name in module.__all__ and getattr(module, item.name) is item.value
        for module in public
    )


def _names_in_types(node):
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            arguments = (child for child in ast.walk(node.args) if isinstance(child, ast.arg))
            types = [node.returns, *(argument.annotation for argument in arguments)]
        case ast.AnnAssign():
            types = [node.annotation]
        case ast.Assign() if isinstance(node.value, ast.Subscript | ast.BinOp):
            types = [node.value]
        case _:
            types = []
    for part in (part for annotation in types if annotation for part in ast.walk(annotation)):
        if isinstance(part, ast.Name):
            yield part.id
        elif isinstance(part, ast.Constant) and isinstance(part.value, str):
            yield from part.value.replace("[", " ").replace("]", " ").split()
