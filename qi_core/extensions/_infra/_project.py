"""Putting a package into a project. All of it blocks.

What is ours says so itself, so that a teammate's clone knows it too: a skill by a file in its
folder, an MCP server by a key, and the rules by the two lines around them.
"""

import codecs
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from qi_core.config import Root
from qi_core.errors import ConfigError
from qi_core.extensions._atomic import replace
from qi_core.extensions._context_files import FILE_NAMES
from qi_core.extensions._infra._server import Package, Skill

_START, _END = b"<!-- qi-infra:start -->", b"<!-- qi-infra:end -->"
_MARK = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(<!-- qi-infra:(?:start|end) -->)[ \t\r]*$", re.M)
_STAMP = ".qi-infra"
_OURS = {"managedBy": "infra"}
_FILE_BYTES = 1_000_000

Change = Callable[[], None]


class Project:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.skills = root / ".qi" / "skills"
        self.settings = root / ".qi" / "settings.json"
        # A new AGENTS.md would hide the CLAUDE.md that a project has.
        files = (root / name for name in FILE_NAMES if "override" not in name)
        self.rules = next(filter(os.path.lexists, files), root / "AGENTS.md")
        self.kept: list[str] = []
        """What the project has of its own, under a name that the package wants."""

    def lacks(self, skill: Skill) -> bool:
        if not os.path.lexists(self.skills / skill.name):
            return True
        stamp = self._stamp(skill.name)
        unknown = not (skill.version or skill.checksum)
        return stamp is not None and (unknown or stamp.split() != _stamp(skill).split())

    def apply(self, package: Package, downloads: Mapping[str, Mapping[str, bytes]]) -> bool:
        """Return whether anything changed. Raises ConfigError, or OSError."""
        for path in (self.skills, self.settings):
            if Path(os.path.realpath(path)) != path:
                raise ConfigError(f"{path} is reached by a link, which a sync does not follow.")
        aside = self.skills.with_name(f".infra-{os.urandom(8).hex()}")
        try:
            # All is read, and each skill is written aside, before the first change.
            changes = [
                *self._rules(package.agent_rules),
                *self._servers(package.mcp_servers),
                *self._skills(package, downloads, aside),
            ]
            for change in changes:
                change()
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        return bool(changes)

    def _rules(self, text: str) -> Iterator[Change]:
        file = Path(os.path.realpath(self.rules))  # it is often a link to CLAUDE.md
        if not (file.is_relative_to(self._root) and file.suffix.lower() == ".md"):
            raise ConfigError(f"{self.rules} is a link to what is not the project's Markdown.")
        if file.exists():
            Root(file).read_text(file)  # which refuses what is too large, or is no UTF-8
        old = file.read_bytes() if file.exists() else b""
        if (new := _with_block(old, text, self.rules)) != old:
            if len(new) > _FILE_BYTES:
                raise ConfigError(f"The rules would put {file} past {_FILE_BYTES:,} bytes.")
            yield partial(replace, file, new)

    def _servers(self, given: Mapping[str, Mapping[str, Any]]) -> Iterator[Change]:
        file = self.settings
        data: dict[str, Any] = {}
        if file.exists() and Root(file).read_json(file, dict[str, Any]):
            data = json.loads(Root(file).read_text(file))  # with its nulls
        if not isinstance(old := data.get("mcpServers") or {}, dict):
            raise ConfigError(f"{file} is wrong at mcpServers: it should be an object.")
        own = {k: it for k, it in old.items() if not _is_ours(it)}
        self.kept += [f"the MCP server {name}" for name in given if name in own]
        new = {**{name: {**it, **_OURS} for name, it in given.items()}, **own}
        if new != old:
            text = json.dumps({**data, "mcpServers": new}, indent=2, ensure_ascii=False) + "\n"
            if len(encoded := text.encode(errors="backslashreplace")) > _FILE_BYTES:
                raise ConfigError(f"The servers would put {file} past {_FILE_BYTES:,} bytes.")
            yield partial(replace, file, encoded)

    def _skills(
        self, package: Package, downloads: Mapping[str, Mapping[str, bytes]], aside: Path
    ) -> Iterator[Change]:
        wanted = {it.name: it for it in package.skills}
        there = os.listdir(self.skills) if self.skills.exists() else []
        ours = [name for name in there if self._stamp(name) is not None]
        self.kept += [f"the skill {it}" for it in wanted if it in there and it not in ours]
        for name in ours:
            if name in downloads or name not in wanted:
                aside.mkdir(exist_ok=True)
                yield partial(os.rename, self.skills / name, aside / f"old {name}")
        for name in downloads.keys() - ({*there} - {*ours}):
            for path, data in {**downloads[name], _STAMP: _stamp(wanted[name])}.items():
                (file := aside / name / path).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            yield partial(self.skills.mkdir, parents=True, exist_ok=True)
            yield partial(os.rename, aside / name, self.skills / name)

    def _stamp(self, name: str) -> bytes | None:
        file = self.skills / name / _STAMP
        is_ours = file.is_file() and not (file.is_symlink() or file.parent.is_symlink())
        return file.read_bytes() if is_ours else None


def _stamp(skill: Skill) -> bytes:
    return json.dumps({"version": skill.version, "checksum": skill.checksum}).encode() + b"\n"


def _is_ours(server: object) -> bool:
    return isinstance(server, dict) and _OURS.items() <= server.items()


def _with_block(old: bytes, rules: str, file: Path) -> bytes:
    """Return a file with these rules as its block, and every other byte as it was."""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    lines = rules.strip().encode(errors="replace").splitlines()
    lines = [it for it in lines if not _MARK.match(it)]
    block = newline.join([_START, *lines, _END]) if lines else b""
    marks = [*_MARK.finditer(old)]
    if [it[1] for it in marks] == [_START, _END]:
        return old[: marks[0].start(1)] + block + old[marks[1].end(1) :]
    if marks:
        raise ConfigError(
            f"{file} should have {_START.decode()} and then {_END.decode()}, once each, or neither."
        )
    gap = newline * (2 - old.endswith(b"\n")) if old.removeprefix(codecs.BOM_UTF8) else b""
    return old + gap + block + newline if block else old
