"""Putting a package into a project. All of it blocks.

What is ours says so itself, so that a teammate's clone knows it too: a skill by a file in its
folder, an MCP server by a key, and the rules by the two lines around them.
"""

import codecs
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qi_core.config import Root
from qi_core.errors import ConfigError
from qi_core.extensions._context_files import FILE_NAMES, MANAGED
from qi_core.extensions._infra.server import Package, Skill
from qi_core.extensions._shared.text import with_line_endings_of
from qi_core.workspaces import replace_file

_START, _END = map(str.encode, MANAGED)
_MARK = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(<!-- qi-infra:(?:start|end) -->)[ \t\r]*$", re.M)
_STAMP = ".qi-infra"
_OURS = {"managedBy": "infra"}
_FILE_BYTES = 1_000_000

Change = Callable[[], None]


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.notes: list[str] = []
        """What of the package is not in force, once it is applied."""
        self._skills = root / ".qi" / "skills"
        self._settings = root / ".qi" / "settings.json"
        there = [it for name in FILE_NAMES if os.path.lexists(it := root / name)]
        self._overrides = [it for it in there if "override" in it.name]
        # A new AGENTS.md would hide the CLAUDE.md that a project has.
        usual = [it for it in there if it not in self._overrides] or [root / "AGENTS.md"]
        self._rules, *self._hidden = usual

    def paths(self, package: Package) -> Iterator[Path]:
        if package.agent_rules.strip():
            yield self._rules
        if package.mcp_servers:
            yield self._settings
        yield from (self._skills / it.name for it in package.skills)

    def still_has(self, paths: Iterable[str]) -> bool:
        """Whether each still has its mark, which a `git checkout` may have taken away."""
        marks = {self._rules: _START, self._settings: b'"managedBy"'}
        try:
            files = (it if it in marks else it / _STAMP for it in map(Path, paths))
            return all(marks.get(it, b"") in Root(it).read_text(it).encode() for it in files)
        except ConfigError:
            return False

    def lacking(self, package: Package, *, afresh: bool) -> Iterator[Skill]:
        """Yield the skills to download. A folder that is the project's own needs none."""
        for skill in package.skills:
            if not os.path.lexists(self._skills / skill.name):
                yield skill
            elif (stamp := self._stamp(skill.name)) is not None:
                is_known = (skill.version or skill.checksum) and not afresh
                if not (is_known and stamp.split() == _stamp(skill).split()):
                    yield skill

    def apply(self, package: Package, downloads: Mapping[str, Mapping[str, bytes]]) -> bool:
        """Return whether anything changed. Raises ConfigError, or OSError."""
        for path in (self._skills, self._settings):
            if Path(os.path.realpath(path)) != path:
                raise ConfigError(f"{path} is reached by a link, which a sync does not follow.")
        aside = self._skills.with_name(f".infra-{os.urandom(8).hex()}")
        try:
            # All is read, and what is new is written aside, before the first change.
            changes = [
                *self._change_rules(package.agent_rules),
                *self._change_servers(package.mcp_servers, aside),
                *self._change_skills(package, downloads, aside),
            ]
            for change in changes:
                change()
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        return bool(changes)

    def _change_rules(self, text: str) -> Iterator[Change]:
        file = Path(os.path.realpath(self._rules))  # it is often a link to CLAUDE.md
        if not (file.is_relative_to(self.root) and file.suffix.lower() == ".md"):
            if not text.strip():
                return
            raise ConfigError(f"{self._rules} is a link to what is not the project's Markdown.")
        yield from _change_block(file, text)
        for other in (it for it in self._hidden if not it.is_symlink()):
            # Where a disk ignores case, AGENTS.MD is the very same file.
            if not (file.exists() and other.samefile(file)):
                with suppress(ConfigError):  # no one reads it, so it may stay as it is
                    yield from _change_block(other, "")
        if text.strip():
            self.notes += [f"{it} hides the organisation's rules." for it in self._overrides]

    def _change_servers(
        self, given: Mapping[str, Mapping[str, Any]], aside: Path
    ) -> Iterator[Change]:
        file = self._settings
        data: dict[str, Any] = {}
        has_settings = file.exists() and Root(file).read_json(file, dict[str, Any])
        before = file.read_bytes() if file.exists() else b""
        if has_settings:
            data = json.loads(before)  # with its nulls
        if not isinstance(old := data.get("mcpServers") or {}, dict):
            raise ConfigError(f"{file} is wrong at mcpServers: it should be an object.")
        own = {k: it for k, it in old.items() if not _is_ours(it)}
        self.notes += [f"The project keeps its own MCP server {it}." for it in given if it in own]
        new = {**{name: {**it, **_OURS} for name, it in given.items()}, **own}
        if new != old:
            text = json.dumps({**data, "mcpServers": new}, indent=2, ensure_ascii=False) + "\n"
            encoded = with_line_endings_of(before, text.encode(errors="backslashreplace"))
            draft = aside / "new settings.json"
            replace_file(draft, encoded, private=True)
            Root(draft).read_json(draft, dict[str, Any])  # or it would stop every later start
            # Private, since its headers may be secret.
            yield partial(replace_file, file, encoded, expected=before, private=True)

    def _change_skills(
        self, package: Package, downloads: Mapping[str, Mapping[str, bytes]], aside: Path
    ) -> Iterator[Change]:
        wanted, folder = {it.name: it for it in package.skills}, self._skills
        there = {*os.listdir(folder)} if folder.exists() else set()
        own = {name for name in there if self._stamp(name) is None}
        self.notes += [f"The project keeps its own skill {it}." for it in wanted if it in own]
        new = {
            name: files
            for name in downloads.keys() - own
            if (files := {**downloads[name], _STAMP: _stamp(wanted[name])}) != _read(folder / name)
        }
        for name in there - own:
            if name in new or name not in wanted:
                aside.mkdir(exist_ok=True)
                yield partial(os.rename, folder / name, aside / f"old {name}")
        for name, files in new.items():
            for path, data in files.items():
                (file := aside / name / path).parent.mkdir(parents=True, exist_ok=True)
                file.touch(0o777 if data.startswith(b"#!") else 0o666)
                file.write_bytes(data)
            yield partial(folder.mkdir, parents=True, exist_ok=True)
            yield partial(os.rename, aside / name, folder / name)

    def _stamp(self, name: str) -> bytes | None:
        file = self._skills / name / _STAMP
        is_ours = file.is_file() and not (file.is_symlink() or file.parent.is_symlink())
        return file.read_bytes() if is_ours else None


def _stamp(skill: Skill) -> bytes:
    return json.dumps({"version": skill.version, "checksum": skill.checksum}).encode() + b"\n"


def _is_ours(server: object) -> bool:
    return isinstance(server, dict) and _OURS.items() <= server.items()


def _read(folder: Path) -> dict[str, bytes]:
    files = (it for it in folder.rglob("*") if it.is_file() and not it.is_symlink())
    return {it.relative_to(folder).as_posix(): it.read_bytes() for it in files}


def _change_block(file: Path, rules: str) -> Iterator[Change]:
    if file.exists():
        Root(file).read_text(file)  # which refuses what is too large, or is no UTF-8
    old = file.read_bytes() if file.exists() else b""
    if (new := _with_block(old, rules, file)) != old:
        if len(new) > _FILE_BYTES:
            raise ConfigError(f"The rules would put {file} past {_FILE_BYTES:,} bytes.")
        yield partial(replace_file, file, new, expected=old)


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
