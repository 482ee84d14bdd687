"""All the layers of settings that hold in one folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from qi_core.config import _trust
from qi_core.config._files import parse_json, read_json, read_variables
from qi_core.config._layers import (
    FLAGS,
    Key,
    Layer,
    Scope,
    Section,
    T,
    declared,
    lookup,
    nested,
    validated,
    variable_for,
)
from qi_core.config._roots import Listed, Root
from qi_core.errors import ConfigError
from qi_core.masking import Masker

_NOT_FROM_A_FILE = ("QI_AGENT_HOME", "QI_CONFIG_DIR", "QI_DEFAULT_PROJECT_TRUST", "QI_ENV_FILE")
_SANDBOX = ("sandbox", "mode")
_KEY_NAMES = ("QI_", "OPENAI_", "SUMMARY_")


class Own(Section):
    """The settings that decide which others there are."""

    default_project_trust: Literal["ask", "always", "never"] = "ask"
    env_file: str | None = None


def folders(cwd: Path) -> tuple[Path, Path, Path]:
    """Return the agent folder, the project, and the git root above that or else `cwd`."""
    parent = Path(os.environ.get("QI_CONFIG_DIR") or "~/.qi")
    user = os.path.abspath(os.path.expanduser(os.environ.get("QI_AGENT_HOME") or parent / "agent"))
    top = next((it for it in (cwd, *cwd.parents) if os.path.exists(it / ".git")), cwd)
    return Path(user), cwd if os.path.isdir(cwd / ".qi") else top, top


def project_folder(project: Path, user_folder: Path) -> Path | None:
    """The home folder's `.qi` is the user's own, and no project's."""
    users = Path(os.path.realpath(user_folder))
    return None if project / ".qi" in (users, users.parent, user_folder.parent) else project / ".qi"


class Config:
    """From the lowest: env files, the user's settings.json, the project's, variables, `settings`.

    Of a project that is not trusted, only harmless keys count. Files are read once, here.

    Args:
        trust: Whether the project is trusted. By default, trust.json and the user's settings say.
        settings: The top layer. Its relative paths start at `cwd`.
        variables: They count as the process's own do, and win over those.
    """

    cwd: Path
    """The folder that these settings hold in, with links resolved."""
    user_folder: Path
    """The agent folder, by default `~/.qi/agent`."""
    project: Path
    """The project's root: `cwd` if that has a `.qi`, else the git root, else `cwd`."""
    project_folder: Path | None
    """The project's `.qi`, which need not exist. None in the home folder, which is no project."""
    trusted: bool
    """Whether the project may run code and change any setting."""
    trust_undecided: bool
    """Whether a front end may ask the user to trust the project: nothing has decided it yet, and
    `defaultProjectTrust` is `ask`. Ask only if `ignored` has something, and save the answer with
    the command `/trust yes` or `/trust no`."""
    masker: Masker
    """It knows the keys in the settings, the environment and the project's env files."""

    def __init__(
        self,
        cwd: str | os.PathLike[str] = ".",
        *,
        trust: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(trust, bool | None) or not isinstance(settings, Mapping | None):
            raise ConfigError("trust= takes True, False or None, and settings= takes a dict.")
        self.cwd = Path(os.path.realpath(os.path.expanduser(cwd)))
        self.user_folder, self.project, self._top = folders(self.cwd)
        self.project_folder = project_folder(self.project, self.user_folder)
        self._given_variables = dict(variables or {})
        self._own_variables = {**os.environ, **self._given_variables}
        self.environ: Mapping[str, str] = self._own_variables
        """The process's variables, over those of the env files."""
        self._from_files: dict[str, tuple[Path, str]] = {}
        self._keys: dict[Key, None] = {}
        self._ignored: dict[str, None] = {}
        self._readable: list[Path] = []
        self.masker = Masker()
        self._flags = Layer(scope="flag", source=FLAGS, folder=self.cwd, data=settings or {})
        self._files = [self._file("user", self.user_folder / "settings.json")]

        self._use_env_files(users := self._env_files())

        # A confined command can write to the project, and so could leave code to be run outside.
        layer = self._confining()
        self._confined = layer is not None and layer.scope != "project"
        usual = self.read(Own).default_project_trust
        if trust is None and not self._confined:
            trust = _trust.recorded(self.user_folder, self.project)
            trust = True if usual == "always" and trust is None else trust
        self.trust_undecided = trust is None and usual == "ask" and not self._confined
        self.trusted, refused = bool(trust), trust is False

        if self.project_folder:
            self._files.append(self._project_layer(self.project_folder / "settings.json", refused))
        self._use_env_files(self._projects_env_file() | users | self._env_files())
        self.masker.learn([dict(os.environ), self._given_variables, self._flags.data])
        self._watch_env_files()
        if not self._confined and (layer := self._confining()):
            raise ConfigError(
                f"{layer.source} cannot set the sandbox to workspace-write, since a command could "
                "then undo that. Leave it out there, and use your own settings or --sandbox."
            )

    @property
    def ignored(self) -> Sequence[str]:
        """The project's files and settings that are ignored because the project is not trusted.

        Each item is a phrase to show to the user. Plugins add items as they look for their files,
        so read this after `load_runtime` has returned, from the `Config` that `qi_setup` received.
        """
        return list(self._ignored)

    def read(self, kind: type[T], *at: str) -> T:
        """Return the merged settings at a key, or with none all, as a `Section` or another type.

        Raises `ConfigError` with the file, the place and what was expected.
        """
        return validated(kind, at, self._layers(declared(kind, at)))

    def layers(self, *at: str) -> Sequence[Layer]:
        """Return those that set a key, the lowest first."""
        layers = self._layers(at[:length] for length in range(1, len(at) + 1))
        return [it for it in layers if lookup(it.data, at) is not None]

    def variable(self, name: str, *, setting: str | None = None) -> str:
        """Return a variable with a name of its own, such as a service's key, or "".

        The process's wins over the value of a `setting`, and that over an env file's.
        """
        return self._own_variables.get(name) or setting or self.environ.get(name, "")

    def path(self, *at: str) -> Path | None:
        """Return the path that a key names, which starts at the folder of the file that set it."""
        for layer in self.layers(*at)[-1:]:
            if given := layer.read(str, *at):
                return layer.folder / os.path.expanduser(given)
        return None

    def roots(
        self, folder: str, *, key: str | None = None, shared: bool = False, code: bool = False
    ) -> Sequence[Root]:
        """Return where to look for things of one kind, from the place that gives way to all others.

        Args:
            folder: Its name in the agent folder, and in the project's `.qi`.
            key: The setting that lists more paths, and excludes some. Every layer's list counts.
            shared: Whether `.agents` has such a folder too, at home and from the git root down.
            code: Whether these run code, so that an untrusted project has none.
        """
        listed = Listed(key or "", self.layers(key) if key else ())
        users, projects = [self.user_folder / folder], list[Path]()
        if self.project_folder:
            projects.append(self.project_folder / folder)
        if shared:
            users.append(Path(os.path.expanduser("~"), ".agents", folder))
            down = [it for it in (self.cwd, *self.cwd.parents) if it.is_relative_to(self._top)]
            projects += [it / ".agents" / folder for it in reversed(down)]
        projects = [it for it in projects if it not in users and os.path.isdir(it)]
        if code and not self.trusted:
            self._ignored |= dict.fromkeys(map(str, projects))
            projects = []
        usual: list[tuple[Scope, Path, bool]] = [("user", it, False) for it in users]
        usual += [("project", it, False) for it in projects]
        roots = []
        order = ["user", "project", "variable", "flag"]
        for scope, path, exact in sorted(usual + listed.added, key=lambda it: order.index(it[0])):
            trusted = self.trusted or scope != "project"
            allows = listed.allows if trusted else partial(self._stays_in_project, listed)
            roots.append(Root(path, scope=scope, listed=exact, trusted=trusted, allows=allows))
        return roots

    def working_folder(self, layer: Layer) -> Path:
        """Return where to start a program that a layer names.

        That is the project for its own, and `cwd` for others. But in a project that is not trusted
        it is a folder apart, since `npx` or `python -m` would run the code that they found there.
        """
        if layer.scope == "project":
            return self.project
        is_home = self.cwd == self.project and not self.project_folder
        if self.trusted or is_home:
            return self.cwd
        apart = self.user_folder / "scratch"
        try:
            if not (stop := apart / ".git").exists():
                apart.mkdir(mode=0o700, parents=True, exist_ok=True)
                stop.write_text("gitdir: none\n")  # or git would act on a repository above it
        except OSError as error:
            raise ConfigError(
                f"Cannot make {apart}: {error.strerror}. Make that possible, or trust the project."
            ) from None
        return apart

    def allow_reading(self, path: Path) -> None:
        """Let the tools read a file or a folder outside the workspace. Call it in `qi_setup`."""
        self._readable.append(path)

    def hide(self, values: Mapping[str, Any]) -> None:
        """Have `mask`, and so every tool result, go without the values that are named like keys."""
        self.masker.learn(values)

    def mask(self, text: str) -> str:
        """Take the keys that `masker` knows out of text."""
        return self.masker.mask(text)

    def _file(self, scope: Scope, file: Path) -> Layer:
        self.masker.learn(data := read_json(file))
        return Layer(scope=scope, source=str(file), folder=file.parent, data=data)

    def _project_layer(self, file: Path, refused: bool) -> Layer:
        data, dropped = dict[str, Any](), list[str]()
        try:
            data = read_json(file)
        except ConfigError:
            if not refused:
                raise
            self._ignored[f"{file}, which cannot be read"] = None
        self.masker.learn(data)
        if not self.trusted:
            data, dropped = _trust.harmless({k: v for k, v in data.items() if v is not None})
        if dropped:
            more = f" and {len(dropped) - 20:,} more" if dropped[20:] else ""
            self._ignored[f"{', '.join(it[:60] for it in dropped[:20])}{more} in {file}"] = None
        return Layer(scope="project", source=str(file), folder=file.parent, data=data)

    def _confining(self) -> Layer | None:
        last = self.layers(*_SANDBOX)[-1:]
        return next((it for it in last if it.read(str, *_SANDBOX) == "workspace-write"), None)

    def _env_files(self) -> dict[Path, dict[str, str]]:
        file = self.path("envFile")
        return {file: read_variables(file, strict=True)} if file else {}

    def _projects_env_file(self) -> dict[Path, dict[str, str]]:
        if os.path.isfile(file := self.project / ".env"):
            if self.trusted:
                return {file: read_variables(file)}
            if _is_meant_for_us(file):
                self._ignored[str(file)] = None
        return {}

    def _watch_env_files(self) -> None:
        """Mask their keys whether or not the project is trusted, since a tool can read them."""
        # The home folder is no project, and macOS asks the user before each of its folders is read.
        home = Path(os.path.realpath(os.path.expanduser("~")))
        self.masker.watch(self.cwd, subfolders=self.cwd != home)
        for folder in self.cwd.parents:
            if folder.is_relative_to(self._top):
                self.masker.watch(folder, subfolders=False)

    def _use_env_files(self, files: Mapping[Path, Mapping[str, str]]) -> None:
        self.masker.learn([*files.values()])  # with the values that give way to others
        self._from_files = {
            name: (file, value)
            for file, variables in files.items()
            for name, value in variables.items()
            if name not in _NOT_FROM_A_FILE and not self._own_variables.get(name)
        }
        self.environ = {**self._own_variables, **{k: v for k, (_, v) in self._from_files.items()}}

    def _layers(self, keys: Iterable[Key]) -> list[Layer]:
        under, over = list[Layer](), list[Layer]()
        for key in keys:
            self._keys[key] = None
            if text := self.environ.get(name := variable_for(key)):
                file, _ = self._from_files.get(name, (None, None))
                source = f"{name} in {file}" if file else f"The variable {name}"
                value = parse_json(text, source) if text.startswith(("[", "{")) else text
                self.masker.learn(data := nested(key, value))
                folder = file.parent if file else self.cwd
                layer = Layer(scope="variable", source=source, folder=folder, data=data)
                (under if file else over).append(layer)
        return [*under, *self._files, *over, self._flags]

    def _stays_in_project(self, listed: Listed, path: Path) -> bool:
        """Or a cloned project could have any file of the user's sent to the provider."""
        bound = self.cwd if self._confined and path.is_relative_to(self.cwd) else self._top
        if Path(os.path.realpath(path)).is_relative_to(bound):
            return listed.allows(path)
        self._ignored[f"the link {path}"] = None
        return False


def _is_meant_for_us(file: Path) -> bool:
    """Most projects have a .env for ends of their own, which is not worth a notice."""
    try:
        return any(it.startswith(_KEY_NAMES) for it in read_variables(file))
    except ConfigError:
        return False
