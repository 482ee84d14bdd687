"""Writing a package to a project's files. Everything here blocks.

Whatever a sync manages carries a marker, so that a teammate's clone recognises it too. A skill has
a stamp file in its folder, an MCP server has the key `managedBy`, and the rules are between two
comment lines. Whatever has no marker is the project's own, and is left alone.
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

from qi_core._util import MB
from qi_core._util.text_and_json import Json
from qi_core.config import Root
from qi_core.errors import ConfigError
from qi_core.extensions._context_files import FILE_NAMES, MANAGED
from qi_core.extensions._infra.client import Downloads, Package, Skill
from qi_core.extensions._shared.text import with_line_endings_of
from qi_core.workspaces import replace_file

_RULES_START, _RULES_END = map(str.encode, MANAGED)
_RULES_MARKER = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*(<!-- qi-infra:(?:start|end) -->)[ \t\r]*$", re.M
)
_STAMP_FILE = ".qi-infra"
_SERVER_MARKER = {"managedBy": "infra"}
_MAX_RULES_FILE_BYTES = 1 * MB

_Change = Callable[[], None]
"""A change to the project that is prepared, and is made when this is called."""


class Project:
    """The files of a project that a sync writes: its rules, its settings and its skills."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.notes: list[str] = []
        """After `apply`, a notice for each part of the package that is not in effect."""
        self._skills_folder = root / ".qi" / "skills"
        self._settings_file = root / ".qi" / "settings.json"
        existing = [root / name for name in FILE_NAMES if os.path.lexists(root / name)]
        self._override_files = [file for file in existing if "override" in file.name]
        ordinary = [file for file in existing if file not in self._override_files]
        # The rules go in the file that the agent reads. A new AGENTS.md would hide a CLAUDE.md.
        self._rules_file = ordinary[0] if ordinary else root / "AGENTS.md"
        self._shadowed_files = ordinary[1:]

    def managed_paths(self, package: Package) -> Iterator[Path]:
        """Yield the files and the skills' folders that a package is written to."""
        if package.agent_rules.strip():
            yield self._rules_file
        if package.mcp_servers:
            yield self._settings_file
        for skill in package.skills:
            yield self._skills_folder / skill.name

    def are_still_managed(self, paths: Iterable[str]) -> bool:
        """Return True if each path still has its marker, which a `git checkout` may remove."""
        try:
            return all(self._has_marker(Path(path)) for path in paths)
        except ConfigError:  # A file is missing, or cannot be read.
            return False

    def _has_marker(self, path: Path) -> bool:
        if path == self._rules_file:
            return _RULES_START in Root(path).read_text(path).encode()
        if path == self._settings_file:
            return '"managedBy"' in Root(path).read_text(path)
        stamp_file = path / _STAMP_FILE
        Root(stamp_file).read_text(stamp_file)
        return True

    def skills_to_download(self, package: Package, *, force: bool) -> list[Skill]:
        """Return the skills that are missing or may be outdated. `force` adds the current ones.

        A skill whose name is taken by a folder of the project's own is never downloaded.
        """
        return [skill for skill in package.skills if self._needs_download(skill, force)]

    def _needs_download(self, skill: Skill, force: bool) -> bool:
        if not os.path.lexists(self._skills_folder / skill.name):
            return True
        stamp = self._read_stamp(skill.name)
        if stamp is None:
            return False
        if force or not (skill.version or skill.checksum):
            return True
        return stamp.split() != _stamp_for(skill).split()  # Git may have changed the line ending.

    def apply(self, package: Package, downloads: Downloads) -> bool:
        """Write a package, and return True if any file changed. Raises ConfigError or OSError."""
        for path in (self._skills_folder, self._settings_file):
            if Path(os.path.realpath(path)) != path:
                raise ConfigError(f"{path} is reached by a link, which a sync does not follow.")
        staging = self._skills_folder.with_name(f".infra-{os.urandom(8).hex()}")
        try:
            # Everything is read, checked and staged before the first change is made, so that a
            # bad package leaves the project as it was.
            changes = [
                *self._prepare_rules(package.agent_rules),
                *self._prepare_servers(package.mcp_servers, staging),
                *self._prepare_skills(package, downloads, staging),
            ]
            for change in changes:
                change()
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return bool(changes)

    def _prepare_rules(self, rules: str) -> Iterator[_Change]:
        file = Path(os.path.realpath(self._rules_file))  # AGENTS.md is often a link to CLAUDE.md.
        if not (file.is_relative_to(self.root) and file.suffix.lower() == ".md"):
            if not rules.strip():
                return
            raise ConfigError(
                f"{self._rules_file} is a link, and not to a Markdown file in the project."
            )
        yield from _prepare_rules_block(file, rules)
        for shadowed in self._shadowed_files:
            # On a disk that ignores case, AGENTS.MD is the same file as AGENTS.md.
            if shadowed.is_symlink() or (file.exists() and shadowed.samefile(file)):
                continue
            with suppress(ConfigError):  # The agent does not read this file, so old rules may stay.
                yield from _prepare_rules_block(shadowed, "")
        if rules.strip():
            for override in self._override_files:
                self.notes.append(f"{override} hides the organisation's rules.")

    def _prepare_servers(self, servers: Mapping[str, Json], staging: Path) -> Iterator[_Change]:
        file = self._settings_file
        old_bytes = b""
        settings: Json = {}
        if file.exists():
            has_settings = bool(Root(file).read_json(file, dict[str, Any]))
            old_bytes = file.read_bytes()
            if has_settings:
                settings = json.loads(old_bytes)  # Unlike `read_json`, this keeps the nulls.
        old_servers = settings.get("mcpServers") or {}
        if not isinstance(old_servers, dict):
            raise ConfigError(f"{file} is wrong at mcpServers: it should be an object.")
        unmanaged = {
            name: server for name, server in old_servers.items() if not _is_managed(server)
        }
        for name in servers:
            if name in unmanaged:
                self.notes.append(f"The project keeps its own MCP server {name}.")
        managed = {name: {**server, **_SERVER_MARKER} for name, server in servers.items()}
        new_servers = managed | unmanaged
        if new_servers == old_servers:
            return
        text = json.dumps({**settings, "mcpServers": new_servers}, indent=2, ensure_ascii=False)
        new_bytes = with_line_endings_of(old_bytes, f"{text}\n".encode(errors="backslashreplace"))
        # Check that the new settings can be loaded, or they would stop every later start.
        draft = staging / "new settings.json"
        replace_file(draft, new_bytes, private=True)
        Root(draft).read_json(draft, dict[str, Any])
        # The file is private, since a server's headers may be secret.
        yield partial(replace_file, file, new_bytes, expected=old_bytes, private=True)

    def _prepare_skills(
        self, package: Package, downloads: Downloads, staging: Path
    ) -> Iterator[_Change]:
        folder = self._skills_folder
        wanted = {skill.name: skill for skill in package.skills}
        existing = set(os.listdir(folder)) if folder.exists() else set()
        unmanaged = {name for name in existing if self._read_stamp(name) is None}
        for name in wanted:
            if name in unmanaged:
                self.notes.append(f"The project keeps its own skill {name}.")
        changed = {}
        for name in downloads.keys() - unmanaged:
            files = {**downloads[name], _STAMP_FILE: _stamp_for(wanted[name])}
            if files != _read_files(folder / name):
                changed[name] = files
        for name in existing - unmanaged:
            if name in changed or name not in wanted:
                staging.mkdir(exist_ok=True)
                yield partial(os.rename, folder / name, staging / f"old {name}")
        for name, files in changed.items():
            _write_files(staging / name, files)
            yield partial(folder.mkdir, parents=True, exist_ok=True)
            yield partial(os.rename, staging / name, folder / name)

    def _read_stamp(self, skill_name: str) -> bytes | None:
        """Return a skill's stamp, or None if the skill is not managed. A link never is."""
        file = self._skills_folder / skill_name / _STAMP_FILE
        if not file.is_file() or file.is_symlink() or file.parent.is_symlink():
            return None
        return file.read_bytes()


def _stamp_for(skill: Skill) -> bytes:
    return json.dumps({"version": skill.version, "checksum": skill.checksum}).encode() + b"\n"


def _is_managed(server: object) -> bool:
    return isinstance(server, dict) and _SERVER_MARKER.items() <= server.items()


def _read_files(folder: Path) -> dict[str, bytes]:
    """Return the content of each regular file under a folder, by relative path."""
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and not file.is_symlink()
    }


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files under a folder. One that starts with `#!` is made executable."""
    for path, data in files.items():
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o777 if data.startswith(b"#!") else 0o666)
        file.write_bytes(data)


def _prepare_rules_block(file: Path, rules: str) -> Iterator[_Change]:
    """Yield any change needed to give a file these rules. Empty rules remove the block."""
    old = b""
    if file.exists():
        Root(file).read_text(file)  # This refuses a file that is too large, or is not UTF-8.
        old = file.read_bytes()
    new = _with_rules_block(old, rules, file)
    if new == old:
        return
    if len(new) > _MAX_RULES_FILE_BYTES:
        raise ConfigError(f"The rules would put {file} past {_MAX_RULES_FILE_BYTES:,} bytes.")
    yield partial(replace_file, file, new, expected=old)


def _with_rules_block(old: bytes, rules: str, file: Path) -> bytes:
    """Return a file's content with these rules between the markers, and every other byte kept."""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    lines = rules.strip().encode(errors="replace").splitlines()
    lines = [line for line in lines if not _RULES_MARKER.match(line)]
    block = newline.join([_RULES_START, *lines, _RULES_END]) if lines else b""
    markers = list(_RULES_MARKER.finditer(old))
    if [marker[1] for marker in markers] == [_RULES_START, _RULES_END]:
        return old[: markers[0].start(1)] + block + old[markers[1].end(1) :]
    if markers:
        raise ConfigError(
            f"{file} should have {_RULES_START.decode()} and then {_RULES_END.decode()}, once "
            "each, or neither."
        )
    if not block:
        return old
    # A new block goes at the end, with a blank line between it and any text.
    if not old.removeprefix(codecs.BOM_UTF8):
        separator = b""
    elif old.endswith(b"\n"):
        separator = newline
    else:
        separator = newline + newline
    return old + separator + block + newline
