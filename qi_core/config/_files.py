"""Reading and changing files of settings. No error quotes one, or is chained, since it has keys."""

import io
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qi_core._util import MB, files
from qi_core._util.json import Json
from qi_core.errors import ConfigError

_DEEPEST = 50


def read_text(path: Path) -> str | None:
    """Return a file of settings or instructions, or None if it is not there."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a terminal could block for ever
            raise ConfigError(f"{path} is not a file. Move it away.")
        with open(path, "rb") as file:
            data = file.read(MB + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MB:
        raise ConfigError(f"{path} is past the limit of {MB:,} bytes. Shorten it.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def read_json(path: Path) -> Json:
    """Return the object in a file. One that is missing or blank counts as empty."""
    text = read_text(path) or ""
    if not isinstance(value := parse_json(text, str(path)) if text.strip() else {}, dict):
        raise ConfigError(f"{path} is wrong at the top: Input should be an object.")
    return value


def parse_json(text: str, source: str) -> object:
    try:
        if _depth(value := json.loads(text)) <= _DEEPEST:
            return value
        raise RecursionError
    except json.JSONDecodeError as error:
        problem = f"is not JSON at line {error.lineno}, column {error.colno}: {error.msg}. Fix it"
    except (RecursionError, ValueError):
        problem = "nests too deeply, or has too long a number. Simplify it"
    raise ConfigError(f"{source} {problem}.")


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def read_variables(path: Path, *, strict: bool = False) -> dict[str, str]:
    """Return what a .env file sets. Values are taken as they stand, with no `$` expanded.

    A line that makes no sense is passed over, since it may be for a shell, unless `strict`.
    """
    from dotenv.parser import parse_stream

    if (text := read_text(path)) is None:
        raise ConfigError(f"The envFile {path} does not exist. Create it, or unset envFile.")
    lines = [*parse_stream(io.StringIO(text))]
    for source, first in (it.original for it in lines if strict and it.error):
        number = first + source.removesuffix(source.lstrip()).count("\n")
        raise ConfigError(f"{path} is wrong at line {number}. Write NAME=value, and close quotes.")
    return {it.key: it.value for it in lines if it.key and it.value}


@contextmanager
def edit_json(path: Path, *, private: bool = False) -> Iterator[Json]:
    """Give a file's object to be changed, and then write it atomically, one process at a time.

    A link stays a link, and the file keeps its mode unless it is to be `private`.
    """
    try:
        real = Path(os.path.realpath(path))
        with files.Lock(real.with_name(f".{real.name}.lock")) as lock:
            try:
                before, data = read_json(real), read_json(real)
                yield data
                if json.dumps(data) != json.dumps(before):
                    mode = None if private or not real.exists() else real.stat().st_mode & 0o777
                    text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
                    files.replace(real, [text.encode(errors="backslashreplace")], mode=mode)
            finally:
                lock.remove()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None


def within(data: Json, *at: str) -> Json:
    """Return the object at a key of a file that is being edited, making it if need be."""
    for name in at:
        if data.get(name) is None:
            data[name] = {}
        if not isinstance(data := data[name], dict):
            raise ConfigError(f"{name} is not an object, so it has no keys. Unset it first.")
    return data
