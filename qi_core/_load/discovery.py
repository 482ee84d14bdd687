"""Finding the plugins that are installed or lie in folders, and letting each read its settings."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import pydantic

from qi_core._hooks.dispatch import Hooks, Plugin
from qi_core._util.aio import describe
from qi_core.config import Config, Root, Section
from qi_core.errors import ConfigError, HookError
from qi_core.extensions._shared.resources import find_resources

_FOR_QI = "It was written for qi-coding-agent's register(api). Port it to @hookimpl functions."
_QI_EXTENSION = re.compile(
    r"^(?:(?:async )?def register\(|from \S+ import .*\bregister\b|(?:from|import) qi_agent\b)",
    re.MULTILINE,
)
_NO_HOOKS = (
    "It has no @hookimpl function at its top level. "
    "Return objects that have hooks from a qi_setup, and tools from a qi_tools."
)


class _WrittenForQi(ConfigError):
    """An extension of qi-coding-agent, which shares our folders."""


class Package(Section):
    source: str
    extensions: list[str] | None = None
    """The plugins to take from it; by default, all."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        return {"source": given} if isinstance(given, str) else given


class Settings(Section):
    extensions: list[str] = pydantic.Field(default_factory=list)
    packages: list[Package] = pydantic.Field(default_factory=list)
    extensions_enabled: bool = True
    disabled_plugins: list[str] = pydantic.Field(default_factory=list)


class Candidate(NamedTuple):
    name: str
    origin: str
    listed: bool
    """Whether the user asked for this very one, so that a start without it would mislead."""
    load: Callable[[], object]
    wanted: bool = True


class PluginLoader:
    """The plugins of one start."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.read(Settings)
        self.inventory: list[tuple[str, str, Plugin | None]] = []
        """The name and origin of each, and the plugin unless it is turned off."""
        self.tolerant = False
        """Whether a broken plugin is only noted, for a command that lists them and runs no turn."""
        self.broken: list[str] = []
        """What is wrong with each plugin that would otherwise have stopped the start."""
        self._notices: list[str] = []

    def load_built_in(
        self, name: str, make: Callable[[], Iterable[object]], *, enabled: bool
    ) -> list[Plugin]:
        wanted = enabled and name not in self._settings.disabled_plugins
        self.inventory.append((name, "built in", Plugin(object(), name) if wanted else None))
        return [Plugin(hooks, name) for hooks in make()] if wanted else []

    def load_from_host(self, hooks: object) -> list[Plugin]:
        plugin = Plugin.of(hooks)
        return [plugin, *self._set_up(plugin)]

    def discover(self, skip: Iterable[object] = ()) -> list[Plugin]:
        """Import what is found, and is not among `beside`. Of two with one name, the later wins."""
        candidates: dict[str, Candidate] = {}
        for it in (*self._installed(), *self._in_folders()):
            if (hidden := candidates.get(it.name, it)).origin != it.origin and hidden.wanted:
                self._notices.append(f"The plugin {it.name} ({it.origin}) hides {hidden.origin}.")
            candidates[it.name] = it
        taken = {*map(id, skip)}
        return [plugin for it in candidates.values() for plugin in self._start(it, taken)]

    def notices(self) -> list[str]:
        return self._notices

    def check_disabled_names(self) -> None:
        """Note the names in `disabledPlugins` that are idle, once all plugins are known."""
        unknown = {*self._settings.disabled_plugins} - {name for name, _, _ in self.inventory}
        for name in sorted(unknown) if self._settings.extensions_enabled else ():
            self._notices.append(f"disabledPlugins has {name}, which is no plugin. See qi list.")

    def _start(self, candidate: Candidate, taken: Iterable[int]) -> list[Plugin]:
        name, origin = candidate.name, candidate.origin
        if name in self._settings.disabled_plugins or not candidate.wanted:
            self.inventory.append((name, origin, None))
            return []
        plugin = Plugin(object(), name, discovered=not candidate.listed, remedy=self._remedy(name))
        self.inventory.append((name, origin, plugin))
        try:
            try:
                plugin.hooks = _imported(candidate)
            except ConfigError as error:
                if isinstance(error, _WrittenForQi) and not candidate.listed:
                    plugin.problem = f"The plugin {name} ({origin}) is skipped. {error}"
                    return [plugin]
                problem = f"The plugin {name} ({origin}) cannot be loaded. {error}"
                raise plugin.with_remedy(ConfigError(problem)) from None
            return [] if id(plugin.hooks) in taken else [plugin, *self._set_up(plugin)]
        except (ConfigError, HookError) as error:
            # It may be a guard, so nothing runs without it unless the user says so.
            problem = self._config.mask(str(error))
            if not self.tolerant:
                raise type(error)(problem) from None
            plugin.problem = problem
            self.broken.append(problem)
            return [plugin]

    def _remedy(self, name: str) -> str:
        names = json.dumps([*self._settings.disabled_plugins, name], ensure_ascii=False)
        setting = shlex.quote(f"disabledPlugins={names}")
        return f"Fix that, or turn the plugin {name} off with: qi config --set {setting}"

    def _set_up(self, plugin: Plugin) -> list[Plugin]:
        """Check a plugin, and return the further ones that it makes of the settings."""
        try:
            hooks = Hooks([plugin])
        except ConfigError as error:
            raise plugin.with_remedy(error) from None
        if self.tolerant:  # A start asks for these later, when it is too late to go on.
            hooks.by_name("qi_models")
            hooks.by_name("qi_stores")
        more = []
        for hook in hooks["qi_setup"]:
            for made in hook.now(config=self._config) or ():
                more.append(child := attrs.evolve(plugin, hooks=made))
                more += self._set_up(child)
        return more

    def _packages(self) -> dict[str, tuple[Package, Path]]:
        layers = self._config.layers("packages") if self._settings.extensions_enabled else ()
        every = [(it, of.folder) for of in layers for it in of.read(list[Package], "packages")]
        return {_project_name(it.source): (it, folder) for it, folder in every}

    def _installed(self) -> Iterator[Candidate]:
        if not self._settings.extensions_enabled:
            return
        packages = {k: it for k, (it, _) in self._packages().items() if not _local(it.source)}
        unmet = {name for name, it in packages.items() if it.extensions != []}
        for point in importlib.metadata.entry_points(group="qi_core"):
            project = _project_name(point.dist.name if point.dist else point.name)
            package = packages.get(project)
            unmet.discard(project)
            wanted = not package or package.extensions is None or point.name in package.extensions
            origin = f"{project} {point.dist.version}" if point.dist else project
            yield Candidate(point.name, origin, package is not None, point.load, wanted)
        for name in sorted(unmet):
            self._notices.append(self._config.mask(_why_missing(name, packages[name].source)))

    def _in_folders(self) -> Iterator[Candidate]:
        roots = [
            Root(folder / os.path.expanduser(path), scope="user")
            for package, folder in self._packages().values()
            if (path := _local(package.source)) and package.extensions != []
        ]
        enabled = self._settings.extensions_enabled
        usual = self._config.roots("extensions", key="extensions", code=True)
        for root in [*roots, *(it for it in usual if enabled or it.scope == "flag")]:
            files = [*find_resources(root, marker="extension.py", suffix=".py")]
            if root.scope == "flag" and not files:
                files = [root.path / "extension.py"]
            for file in files:
                place = file.parent if file.name == "extension.py" else file
                listed = root.listed and (root.scope == "flag" or root.path in (place, file))
                name = place.name.removesuffix(".py")
                yield Candidate(name, str(place), listed, partial(_import_file, root, file))


def _local(source: str) -> str | None:
    if source.startswith(("local:", "/", ".", "~")):
        return source.removeprefix("local:")
    return None


def _project_name(source: str) -> str:
    """Return the name of the distribution in a requirement, as an index would spell it."""
    named = None if _local(source) else re.match(r"(?:pip:|pypi:)?([\w.-]+)(?![\w.+-]*:)", source)
    return re.sub(r"[-_.]+", "-", named[1]).lower() if named else source


def _why_missing(name: str, source: str) -> str:
    try:
        points = importlib.metadata.distribution(name).entry_points
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return f"The package {source} is in packages, but not installed. Install it with pip."
    why = _FOR_QI if points.select(group="qi.extensions") else "It has no entry point in qi_core."
    return f"The package {name} is skipped. {why}"


def _imported(candidate: Candidate) -> object:
    try:
        hooks = candidate.load()
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [it.lineno for it in frames if it.filename.startswith(candidate.origin)]
        place = f" (line {lines[-1]})" if lines else ""
        raise ConfigError(f"{describe(error).rstrip('.')}{place}.") from None
    if not any(name.startswith("qi_") and name != "qi_core" for name in dir(hooks)):
        if hasattr(hooks, "register") and not hasattr(hooks, "hookimpl"):
            raise _WrittenForQi(_FOR_QI)
        raise ConfigError(_NO_HOOKS)
    return hooks


def _import_file(root: Root, file: Path) -> object:
    """`extension.py` stands for its folder, so it can import what lies beside it with a dot."""
    text = root.read_text(file)
    if _QI_EXTENSION.search(text) and "hookimpl" not in text:
        raise _WrittenForQi(_FOR_QI)  # and its imports would fail with less to go on
    name = f"qi_extension_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    beside: Any = [str(file.parent)] if file.name == "extension.py" else None
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=beside)
    if not (spec and spec.loader):
        raise ConfigError("Give a .py file, or a folder with an extension.py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
