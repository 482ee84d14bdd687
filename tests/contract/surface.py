"""Read the library's public names from its source, for promises.py and reference.py."""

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

_PUBLIC_DUNDERS = {"__init__", "__aenter__", "__enter__", "__aiter__", "__iter__", "__getitem__"}
_HANDED_OUT = {"Entry", "Job", "Run", "Session"}
"""The classes whose constructors are private: a program gets their instances from the library."""


@dataclass
class Item:
    """A class, a function, a field or a type alias, with its syntax tree and its docstring."""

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
    """Return the keys that a function takes through `**options: Unpack[...]`, or None."""
    kwarg = item.node.args.kwarg
    if kwarg and (match := re.fullmatch(r"Unpack\[(\w+)\]", ast.unparse(kwarg.annotation))):
        return _keys(find(item.module, match[1]))
    return None


def _keys(typed_dict):
    """Return a TypedDict's keys, those of its bases first."""
    bases = (find(typed_dict.module, ast.unparse(base)) for base in typed_dict.node.bases)
    inherited = [key for base in bases if base for key in _keys(base)]
    by_name = {key.name: key for key in [*inherited, *typed_dict.members]}
    return list(by_name.values())


def modules():
    """Return the names of the public modules."""
    names = (module.name for module in pkgutil.walk_packages(qi_core.__path__, "qi_core."))
    return ["qi_core", *(name for name in names if "._" not in name)]


def exports(module):
    """Return the items that a public module exports, by name."""
    imported = importlib.import_module(module)
    for name in imported.__all__:
        getattr(imported, name)  # This loads the exports that are lazy.
    return {name: find(module, name) for name in sorted(imported.__all__)}


def hooks():
    """Return an item for each hook that a plugin may implement."""
    return find(Specs.__module__, Specs.__name__).members


def reached():
    """Return the aliases and classes that public signatures name, and that no module exports."""
    to_visit = [export for module in modules() for export in exports(module).values()]
    seen = {(export.module, export.name) for export in to_visit}
    to_visit += hooks()
    unexported = {}
    while to_visit:
        item = to_visit.pop()
        to_visit += item.members
        for name in _names_in_types(item.node):
            other = find(item.module, name)
            if other and _is_type(other) and (other.module, other.name) not in seen:
                seen.add((other.module, other.name))
                to_visit.append(unexported.setdefault(other.name, other))
    return dict(sorted(unexported.items()))


@functools.cache
def find(module, name):
    """Return a name's definition, following imports, or None if it is outside this project."""
    if not module.startswith("qi_core"):
        return None
    tree = _syntax_tree(module)
    if item := _definitions(tree.body, module).get(name):
        return _with_members(item) if item.is_class else item
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(node.module, alias.name)
    return None


@functools.cache
def _syntax_tree(module):
    return ast.parse(inspect.getsource(importlib.import_module(module)))


def _definitions(body, module):
    """Return an item for each name that a list of statements defines, by name."""
    items = {}
    for node, next_node in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            decorators = map(ast.unparse, node.decorator_list)
            if not any(decorator.endswith(".setter") for decorator in decorators):
                items[node.name] = Item(node.name, node, module, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name = ast.unparse(target).removeprefix("self.")
            # A string that follows an assignment is its docstring.
            has_doc = isinstance(next_node, ast.Expr) and isinstance(next_node.value, ast.Constant)
            doc = inspect.cleandoc(next_node.value.value) if has_doc else ""
            if name.isidentifier():
                items[name] = Item(name, node, module, doc)
    return items


def _with_members(item):
    """Fill in a class's public members, including those of private bases, and return the class."""
    members = {}
    for base in item.node.bases:
        parent = find(item.module, ast.unparse(base).partition("[")[0])
        if parent and not is_exported(parent):
            members |= {member.name: member for member in parent.members}
    declared = _definitions(item.node.body, item.module)
    if "__init__" in declared:
        members |= _instance_attributes(declared["__init__"])
    members |= declared
    is_view = item.module == "qi_core._session.views" and item.name != "ShellRun"
    if item.name in _HANDED_OUT or is_view:
        members.pop("__init__", None)
    item.members = [member for name, member in members.items() if _is_public_member(item, name)]
    return item


def _instance_attributes(init):
    """Return an item for each attribute that a constructor sets, by name."""
    assigned = _definitions(init.node.body, init.module)
    arguments = {node.arg: node for node in ast.walk(init.node.args) if isinstance(node, ast.arg)}
    attributes = {}
    for target in filter(_is_set_on_self, ast.walk(init.node)):
        attribute = assigned.get(target.attr) or Item(target.attr, target, init.module)
        if not isinstance(attribute.node, ast.AnnAssign):
            # The argument of the same name has the type.
            attribute.node = arguments.get(target.attr, attribute.node)
        attributes[target.attr] = attribute
    return attributes


def _is_public_member(owner, name):
    """Return whether a member is public. A class's hooks and pydantic's machinery are not."""
    if name in _PUBLIC_DUNDERS or owner.name == Specs.__name__:
        return True
    return not name.startswith(("_", "qi_", "model_config", "model_post"))


def _is_set_on_self(node):
    is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_set and ast.unparse(node.value) == "self"


def _is_type(item):
    is_alias = isinstance(getattr(item.node, "value", None), ast.Subscript | ast.BinOp)
    return is_alias or item.is_class


def is_exported(item):
    """Return whether any public module exports an item."""
    return any(
        item.name in module.__all__ and getattr(module, item.name) is item.value
        for module in map(importlib.import_module, modules())
    )


def _names_in_types(node):
    """Yield every name in the annotations of a function or a field, or in a type alias."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            arguments = (child for child in ast.walk(node.args) if isinstance(child, ast.arg))
            annotations = [node.returns, *(argument.annotation for argument in arguments)]
        case ast.AnnAssign():
            annotations = [node.annotation]
        case ast.Assign() if isinstance(node.value, ast.Subscript | ast.BinOp):
            annotations = [node.value]
        case _:
            annotations = []
    for annotation in filter(None, annotations):
        for part in ast.walk(annotation):
            if isinstance(part, ast.Name):
                yield part.id
            elif isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield from part.value.replace("[", " ").replace("]", " ").split()
