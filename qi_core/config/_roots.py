"""The places in which skills, plugins and their kin are sought."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs

from qi_core.config._files import read_json, read_text
from qi_core.config._layers import Layer, Scope, T
from qi_core.errors import ConfigError


@attrs.frozen
class Root:
    """A folder to search, or one file."""

    path: Path
    scope: Scope = attrs.field(default="flag", kw_only=True)
    listed: bool = attrs.field(default=True, kw_only=True)
    """Whether someone gave this very path, and so should hear if it is missing."""
    trusted: bool = attrs.field(default=True, kw_only=True)
    allows: Callable[[Path], bool] = attrs.field(default=lambda path: True, kw_only=True)
    """False for a path that the settings exclude, or that leads out of an untrusted project."""

    def read_text(self, file: Path) -> str:
        """Return UTF-8 text of up to 1 MB, with no BOM and plain newlines, or raise ConfigError."""
        if (text := read_text(file)) is None:
            raise ConfigError(f"{file} does not exist. Check the path.")
        return text

    def read_json(self, file: Path, kind: type[T]) -> T:
        """Return a file's object, validated as `Config.read` does."""
        self.read_text(file)
        data: Any = read_json(file)
        return Layer(scope=self.scope, source=str(file), folder=file.parent, data=data).read(kind)


class Listed:
    """What the layers list under one key: paths and globs, perhaps after `!`, `-` or `+`."""

    def __init__(self, key: str, layers: Iterable[Layer]) -> None:
        self.added: list[tuple[Scope, Path, bool]] = []
        """Each path, after its scope, and before whether it was given as it is."""
        self._excluded: list[Path] = []
        self._forced: list[Path] = []
        for layer in layers:
            for entry in filter(None, layer.read(list[str], key)):
                mark = entry[0] if entry[0] in "!-+" else ""
                given = entry.removeprefix(mark)
                path = Path(os.path.abspath(layer.folder / os.path.expanduser(given)))
                exact = os.path.lexists(path) or not glob.has_magic(given)
                paths = [path] if exact else _expanded(layer.folder, given)
                if mark in ("!", "-"):
                    self._excluded += paths
                else:
                    self.added += [(layer.scope, it, exact) for it in paths]
                    self._forced += paths if mark or layer.scope == "flag" else []

    def allows(self, path: Path) -> bool:
        return not _is_under(path, self._excluded) or _is_under(path, self._forced)


def _expanded(folder: Path, pattern: str) -> list[Path]:
    found = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
    return sorted(Path(os.path.abspath(folder / it)) for it in found)


def _is_under(path: Path, places: Iterable[Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(
        path.is_relative_to(it) or real.is_relative_to(os.path.realpath(it)) for it in places
    )
