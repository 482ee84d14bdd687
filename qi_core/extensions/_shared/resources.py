"""Finding the files of skills, commands, styles and tools, and reading Markdown's front matter."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qi_core.config import Root
from qi_core.errors import ConfigError

_DEEPEST = 6
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)
_FRONT_CHARS = 20_000
_FREE_TEXT = re.compile(
    r"""^(description|argument-hint|when.to.use): +([^\s"'|>].*)$(?!\n\s+\S)""", re.M
)
"""People write `argument-hint: [a] [b]`, and colons in a description, which YAML would refuse."""


def as_roots(folders: Sequence[str | os.PathLike[str]]) -> list[Root]:
    if wrong := [it for it in folders if not isinstance(it, str | os.PathLike)]:
        raise ConfigError(f"A {type(wrong[0]).__name__} is no folder. Give each path by itself.")
    return [Root(Path(os.path.abspath(os.path.expanduser(it)))) for it in folders]


def find_resources(
    root: Root, *, marker: str | None = None, suffix: str | None = None, deep: bool = False
) -> Iterator[Path]:
    """Yield files with the suffix, and the marker of each folder that is one thing.

    What should be there and is not is yielded too, for the reader to complain of.
    """
    seen: set[str] = set()

    def search(place: Path, depth: int) -> Iterator[Path]:
        if not os.path.isdir(place):
            if place.suffix == suffix if depth else root.listed:
                yield place
        elif marker and (os.path.lexists(place / marker) or (depth and not deep)):
            yield place / marker
        elif depth <= _DEEPEST * deep and (real := os.path.realpath(place)) not in seen:
            seen.add(real)
            for name in sorted(os.listdir(place)) if os.access(place, os.R_OK) else ():
                if not name.startswith((".", "_", "node_modules")) and root.allows(place / name):
                    yield from search(place / name, depth + 1)

    return filter(root.allows, search(root.path, 0) if root.allows(root.path) else ())


class Document(NamedTuple):
    """A Markdown file. Its fields are text as written, so that `name: no` is not False."""

    file: Path
    fields: dict[str, Any]
    body: str

    @classmethod
    def read(cls, root: Root, file: Path) -> "Document":
        text = root.read_text(file)
        if not (found := _FRONT_MATTER.match(text)):
            if re.match(r"\s*---[ \t]*\n\s*[\w-]+:", text):
                raise ConfigError(f"The front matter of {file} has no end. Close it with ---.")
            return cls(file, {}, text.strip())
        fields = _parse(found[1], file, text.count("\n", 0, found.start(1)))
        return cls(file, fields, text[found.end() :].strip())

    def text(self, name: str) -> str:
        """Return a field on one line. `argument-hint: [file]` is a list only to YAML."""
        value = self.fields.get(name, "")
        if isinstance(value, list) and all(isinstance(it, str) for it in value):
            value = f"[{', '.join(value)}]"
        if not isinstance(value, str):
            raise self._wrong(name, "text")
        return " ".join(value.split())

    def flag(self, name: str, default: bool) -> bool:
        word = self.text(name).lower()
        if word not in ("", "true", "yes", "on", "false", "no", "off"):
            raise self._wrong(name, "true or false")
        return word in ("true", "yes", "on") if word else default

    def items(self, name: str) -> list[str] | None:
        """Return a list, which may also be written as text with commas."""
        value = self.fields.get(name, "")
        if isinstance(value, str):
            return [it.strip() for it in re.split(r",(?![^{(]*[})])", value)] if value else None
        if not (isinstance(value, list) and all(isinstance(it, str) for it in value)):
            raise self._wrong(name, "a list of text")
        return value

    @property
    def description(self) -> str:
        """The field, or else the first paragraph that is not a heading."""
        prose = re.sub(r"(?m)^#+ .*", "", self.body).strip() or self.body.lstrip("# ")
        return self.text("description") or " ".join(re.split(r"\n\s*\n", prose)[0].split())

    def _wrong(self, name: str, expected: str) -> ConfigError:
        return ConfigError(f"{self.file} is wrong at {name}: it should be {expected}.")


def requested_model(document: Document, root: Root, notices: list[str]) -> str | None:
    """Return the model that a command or an agent asks for, if it may choose one."""
    if (model := document.text("model")) in ("", "inherit"):
        return None
    if not root.trusted:  # it would choose where the conversation and the files are sent
        notices.append(f"The model in {document.file} is ignored until you /trust the project.")
        return None
    return model


def _parse(text: str, file: Path, lines_before: int) -> dict[str, Any]:
    import yaml

    if len(text) > _FRONT_CHARS:
        raise ConfigError(f"The front matter of {file} is past {_FRONT_CHARS:,} characters.")
    quoted = _FREE_TEXT.sub(lambda it: "{}: '{}'".format(it[1], it[2].replace("'", "''")), text)
    try:
        try:
            fields = yaml.load(text, yaml.BaseLoader) or {}  # it builds only text, lists and dicts
        except yaml.YAMLError:
            fields = yaml.load(quoted, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {lines_before + mark.line + 1}" if mark else ""
        raise ConfigError(
            f"The front matter of {file} is not YAML{place}. Quote values with : * or [ in them."
        ) from None
    if not isinstance(fields, dict):
        raise ConfigError(f"The front matter of {file} should be lines of `key: value`.")
    return fields
