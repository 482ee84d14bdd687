"""`open_store`, which turns a folder or a URL into a store."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from qi_core._hooks.dispatch import Hooks
from qi_core._hooks.specs import Specs
from qi_core._store import SessionStore
from qi_core._util.aio import describe_error
from qi_core.errors import ConfigError, HookError, QiError
from qi_core.stores._jsonl import JsonlStore

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):")
_MISTYPED_URL = re.compile(
    r"\0|://|:[^/]*@|\b(password|dbname|host|namespace)=|^\s*(\$|(postgres|postgresql|sqlite)//)"
)
_POSTGRES_OPTIONS = {"namespace": str, "lease_seconds": float, "pool_size": int, "timeout": float}


def open_store(
    url: str | os.PathLike[str],
    *,
    extensions: Iterable[object] = (),
    relative_to: str | os.PathLike[str] = ".",
) -> SessionStore:
    """Return the store that a folder or a URL names. The store connects on first use.

        a/folder
        sqlite:///relative.db, sqlite:////absolute.db, sqlite:///~/home.db
        postgresql://user:password@host/database

    A URL's query may set the store's options, such as `?namespace=acme`. Any other scheme is
    looked up in the `qi_stores` hook: first of `extensions`, and then of the installed plugins.
    No error shows the URL, which may hold a password.
    """
    match = _SCHEME.match(url) if isinstance(url, str) else None
    if not isinstance(url, str) or match is None:
        return JsonlStore(_folder_path(os.fspath(url), relative_to))
    url = url.strip()
    scheme = match[1].lower()
    if scheme == "sqlite":
        return _open_sqlite(url, Path(relative_to))
    if scheme in ("postgresql", "postgres"):
        dsn, options = _take_options(url, _POSTGRES_OPTIONS)
        from qi_core.stores._postgres import PostgresStore

        return PostgresStore(scheme + dsn[len(scheme) :], **options)
    factory = Hooks(extensions).merge(Specs.qi_stores).get(scheme) or _installed_factory(scheme)
    try:
        store = factory(url)
    except QiError:
        raise
    except Exception as error:
        raise HookError(
            f"The plugin for {scheme}: URLs raised {type(error).__name__}. Check the URL."
        ) from None
    if not hasattr(store, "lease"):
        raise HookError(f"The plugin for {scheme}: URLs must return a SessionStore.")
    return store


def _folder_path(name: str, base: str | os.PathLike[str]) -> Path:
    """Return the folder that `name` stands for, or raise ConfigError if it is a mistyped URL.

    If such a URL became a new folder, the user's sessions would seem to be lost.
    """
    path = Path(base, os.path.expanduser(name))
    if name.strip() and os.path.isdir(path):
        return path
    if not name.strip() or _MISTYPED_URL.search(name):
        raise ConfigError(
            "The store is neither a folder nor a URL. Give a folder, sqlite:///file.db or "
            "postgresql://host/database. Variables in it are not expanded."
        )
    if path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
        raise ConfigError(f"{name} is not a folder. For a SQLite file, write sqlite:///{name}")
    return path


def _open_sqlite(url: str, base: Path) -> SessionStore:
    rest, options = _take_options(url, {"namespace": str})
    match = re.fullmatch(r"(?i)sqlite:///([^?]+)", rest)
    if match is None or match[1] == ":memory:":
        raise ConfigError(
            "Write a SQLite URL as sqlite:///relative.db or sqlite:////absolute.db. "
            "Its one option is ?namespace=NAME."
        )
    path = Path(os.path.expanduser(unquote(match[1])))
    # One slash too few would otherwise make a second, empty database in a new tree of folders.
    if not path.is_absolute() and not (base / path).parent.is_dir() and len(path.parts) > 1:
        raise ConfigError(
            f"There is no folder {(base / path).parent.absolute()}. Make it, or write an "
            f"absolute path with four slashes: sqlite:////{path}"
        )
    from qi_core.stores._sqlite import SqliteStore

    return SqliteStore(base / path, **options)


def _take_options(
    url: str, parsers: Mapping[str, Callable[[str], object]]
) -> tuple[str, dict[str, Any]]:
    """Remove the options in `parsers` from a URL, and return the URL and their values.

    The rest of the URL stays as it was written.
    """
    start, _, query = url.partition("?")
    options = {}
    other_pairs = []
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name not in parsers:
            other_pairs.append(pair)
            continue
        if name in options:
            raise ConfigError(f"The store's URL sets {name} twice. Set it once.")
        try:
            options[name] = parsers[name](unquote(value))
        except ValueError:
            raise ConfigError(f"In the store's URL, give {name} as a number.") from None
    if not other_pairs:
        return start, options
    return f"{start}?{'&'.join(other_pairs)}", options


def _installed_factory(scheme: str) -> Callable[[str], SessionStore]:
    """Return the store factory that an installed plugin offers for this scheme."""
    from importlib.metadata import entry_points

    load_failures = ""
    for entry_point in entry_points(group="qi_core"):
        try:
            if factory := Hooks([entry_point.load()]).merge(Specs.qi_stores).get(scheme):
                return factory
        except Exception as error:
            load_failures += (
                f" The plugin {entry_point.name} could not be loaded ({describe_error(error)})."
            )
    raise ConfigError(
        f"No store takes {scheme}: URLs. Give a folder, sqlite:///file.db or "
        f"postgresql://host/database, or install a plugin that adds the scheme.{load_failures}"
    )
