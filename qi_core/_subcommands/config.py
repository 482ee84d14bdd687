"""`qi config`: show and change settings.json."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from qi_core._load.builder import RuntimeBuilder
from qi_core._load.settings import AllChatSettings, EvalSettings
from qi_core._load.trust import trust_notices
from qi_core._subcommands.call import SubcommandCall
from qi_core._util.json import Json
from qi_core._util.secrets import is_secret_name
from qi_core.commands import Outcome, Table
from qi_core.config import Config, Layer
from qi_core.config._files import edit_json, parse_json, read_json, within
from qi_core.config._layers import Key, Scope, leaves, lookup, merged, misspelt, variable_for
from qi_core.errors import ConfigError, InvalidInput, QiError
from qi_core.extensions._shared.parser import Parser
from qi_core.masking import Masker

_NEW = "The new value"


def run(call: SubcommandCall) -> Outcome:
    parser = Parser(
        prog="qi config", description="Show the settings that hold here, or change some."
    )
    add = parser.add_argument
    add("-l", "--local", action="store_true", help="the project's settings.json, not your own")
    add("--get", metavar="KEY", help="one value, such as compaction.enabled")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="JSON, or else text")
    add("--unset", metavar="KEY", action="append", default=[])
    add("--keys", action="store_true", help="list every key, with its variable")
    options = call.parse(parser)
    if options.set or options.unset:
        if options.get:
            parser.error("--get cannot go with --set or --unset")
        return _change(call, options.local, options.set, options.unset)
    notices = _problems(config := call.config())
    if options.keys:
        sections = {key[:-1] for key in config._keys}
        keys = {".".join(it): variable_for(it) for it in sorted(config._keys.keys() - sections)}
        table = Table(columns=["Key", "Variable"], rows=[*keys.items()])
        return Outcome(table=table, data=keys, notices=notices)
    layers = config._layers([*config._keys])
    if options.local:
        file = call.folder(local=True) / "settings.json"
        layers = [
            Layer(scope="project", source=str(file), folder=file.parent, data=read_json(file))
        ]
    shown = _masked(merged(layers), config)
    if options.get is None:
        return _overview(config, layers, shown, notices)
    if (value := lookup(shown, _key(options.get))) is None:
        return Outcome(notices=[*notices, f"{options.get} is not set."], failed=True)
    return Outcome(
        text=value if isinstance(value, str) else _as_json(value), data=value, notices=notices
    )


def _problems(config: Config) -> list[str]:
    """Start as far as can be done, since only a key's reader knows its type and its variable."""
    problems, stopped = _tried(lambda: config)
    return [*trust_notices(config), *problems] if stopped else problems


def _overview(config: Config, layers: Sequence[Layer], shown: Json, notices: list[str]) -> Outcome:
    rows = []
    for key, value in leaves(shown):
        layer = next(it for it in reversed(layers) if lookup(it.data, key) is not None)
        source = layer.source if layer.scope == "variable" else layer.scope
        rows.append(
            [".".join(key), f"{_as_json(value):.100}", source.removeprefix("The variable ")]
        )
    lines = [f"User: {config.user_folder / 'settings.json'}"]
    if folder := config.project_folder:
        lines.append(
            f"Project: {folder / 'settings.json'} ({'' if config.trusted else 'not '}trusted)"
        )
    return Outcome(
        table=Table(columns=["Key", "Value", "From"], rows=rows) if rows else None,
        text="\n".join(lines if rows else ["Nothing is set.", *lines]),
        notices=notices,
        data=shown,
    )


def _masked(data: Json, config: Config) -> Json:
    (own := Masker()).learn(data)

    def hide(value: Any, secret: bool) -> Any:
        if isinstance(value, dict):
            private = {k: secret or is_secret_name(k) or k in ("env", "headers") for k in value}
            return {key: hide(item, private[key]) for key, item in value.items()}
        if isinstance(value, list):
            return [hide(item, secret) for item in value]
        if isinstance(value, str):
            return Masker.MARK if secret else own.mask(config.mask(value))
        return value

    return dict(hide(data, False))


def _change(
    call: SubcommandCall, local: bool, sets: Sequence[str], unsets: Sequence[str]
) -> Outcome:
    file = call.file_to_write("settings.json", local=local)
    if not all("=" in it for it in sets):
        raise InvalidInput(
            "--set takes KEY=VALUE, as in: qi config --set defaultThinkingLevel=high"
        )
    values = {_key(key): _value(key, text) for key, _, text in (it.partition("=") for it in sets)}
    notices = []
    with edit_json(file) as data:
        for key in map(_key, unsets):
            if isinstance(parent := lookup(data, key[:-1]), dict) and key[-1] in parent:
                del parent[key[-1]]
            else:
                notices.append(f"{'.'.join(key)} was not set in {file}.")
        for key, value in values.items():
            within(data, *key[:-1])[key[-1]] = value
        if sections := {key[0]: data[key[0]] for key in values}:
            scope: Scope = "project" if local else "user"
            _check(call, Layer(scope=scope, source=_NEW, folder=file.parent, data=sections))
    try:
        left = _problems(config := call.config())
    except ConfigError as error:  # as when the other settings.json is broken
        notices.append(str(error))
    else:
        notices += misspelt(config._keys, values)
        notices += left
    return Outcome(text=f"Saved {file}.", notices=notices, data={"file": str(file)})


class _Trial(Config):
    """The settings, with new values over all the files and variables."""

    def __init__(self, call: SubcommandCall, new: Layer) -> None:
        self._new = new
        flags = dict(call.settings)
        if new.scope == "project" and not call.config().trusted:
            flags |= {"extensionsEnabled": False, "extensions": None}  # to check is not to trust
        super().__init__(call.cwd, trust=call.trust, settings=flags)

    def _layers(self, keys: Iterable[Key]) -> list[Layer]:
        *others, flags = super()._layers(keys)
        return [*others, self._new, flags]


def _check(call: SubcommandCall, new: Layer) -> None:
    """Refuse the new values if their reader would, or if they would stop a start."""
    problems, stopped = _tried(partial(_Trial, call, new))
    for problem in problems:
        # A server may take several calls to write.
        if _NEW in problem and " is wrong at mcpServers." not in problem:
            start = max(problem.find(f"{_NEW} is wrong"), 0)
            raise ConfigError(f"Nothing was saved. {problem[start:]}")
    if stopped and not _tried(call.config)[1]:
        raise ConfigError(f"Nothing was saved. {problems[-1]}")


def _tried(make: Callable[[], Config]) -> tuple[list[str], bool]:
    """Return the problems of a start, and whether the last one stopped it."""
    try:
        (start := RuntimeBuilder(make())).config.read(AllChatSettings)
        start.config.read(EvalSettings, "evals")
        return start.notices(start.assemble()[0]), False
    except QiError as error:
        return [str(error)], True


def _key(text: str) -> Key:
    """A part with a dot in it goes in double quotes."""
    key = tuple(next(csv.reader([" ".join(text.split())], delimiter="."), ()))
    if not (key and all(key)) or len(key) > 20:
        raise InvalidInput("That is not a key. Write one such as compaction.enabled.")
    return key


def _value(key: str, text: str) -> object:
    text = text.lower() if text in ("True", "False") else text
    try:
        value = parse_json(text, f"The value of {key}")
        json.dumps(value, allow_nan=False)
    except (ConfigError, ValueError):
        if text.lstrip().startswith(("[", "{")):
            raise InvalidInput(f"The value of {key} is not JSON. Check its quotes.") from None
        return text
    return value


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
