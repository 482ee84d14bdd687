"""`qi list` and `qi doctor`: what a start here would load, and whether it would work."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from qi_core._load import load_runtime
from qi_core._load.builder import RuntimeBuilder
from qi_core._load.model_files import ProviderConfig, model_files
from qi_core._load.providers import Providers
from qi_core._load.settings import AllChatSettings
from qi_core._subcommands.call import SubcommandCall
from qi_core._subcommands.endpoint import list_models
from qi_core.commands import Outcome
from qi_core.config._files import read_json
from qi_core.config._layers import declared, leaves, misspelt
from qi_core.errors import ConfigError, InvalidInput, ModelError, QiError
from qi_core.extensions._shared.parser import Parser
from qi_core.models._profile import full_name


class _Finding(NamedTuple):
    state: Literal["ok", "note", "error"]
    subject: str
    detail: str


def run(call: SubcommandCall) -> Outcome:
    parser = Parser(prog="qi doctor", description="Check the set-up. An error gives exit code 1.")
    parser.add_argument("--offline", action="store_true", help="ask no model or MCP server")
    online = not call.parse(parser).offline
    findings = [*_files(call)]
    if all(it.state != "error" for it in findings):
        try:
            findings += _broken_plugins(call) or _setup(call, online)
        except QiError as error:
            findings.append(_Finding("error", "start", str(error)))
    for program, use in {
        "bash": "the bash tool",
        "git": "git's state",
        "rg": "a faster grep",
    }.items():
        if not shutil.which(program):
            findings.append(_Finding("note", program, f"Install it, for {use}."))
    return Outcome(
        text="\n".join(f"{it.state:5}  {it.subject}: {it.detail}" for it in findings),
        failed=any(it.state == "error" for it in findings),
        data=[it._asdict() for it in findings],
    )


def _files(call: SubcommandCall) -> Iterator[_Finding]:
    files = [call.folder() / f"{it}.json" for it in ("settings", "models", "auth", "trust")]
    with suppress(ConfigError):
        files.append(call.folder(local=True) / "settings.json")
    for file in (it for it in files if it.exists()):
        try:
            read_json(file)
        except ConfigError as error:
            yield _Finding("error", "file", str(error))
        else:
            exposed = file.name == "auth.json" and file.stat().st_mode & 0o077
            detail = f"Others can read {file}. Run chmod 600 on it." if exposed else str(file)
            yield _Finding("note" if exposed else "ok", "file", detail)


def _broken_plugins(call: SubcommandCall) -> list[_Finding]:
    """Find every plugin that would stop a start, which itself names only the first."""
    start = call.builder()
    start.plugin_loader.tolerant = True
    start.plugin_loader.discover()
    return [_Finding("error", "plugin", problem) for problem in start.plugin_loader.broken]


def _setup(call: SubcommandCall, online: bool) -> list[_Finding]:
    start = call.builder()
    trust = f"{start.config.project} is {'' if start.config.trusted else 'not '}trusted."
    findings, model = asyncio.run(_running(call, online))
    findings = [_Finding("ok", "project", trust), *findings, *_slips(start)]
    return [*findings, *(_server(start, model) if online and model else ())]


def _slips(start: RuntimeBuilder) -> Iterator[_Finding]:
    """Find what a start lets pass, or would come upon only later."""
    config, (_, providers) = start.config, start.assemble()
    config.read(AllChatSettings)
    for layer in config._files:
        for text in dict.fromkeys(misspelt(config._keys, dict(leaves(layer.data)))):
            yield _Finding("note", "file", f"{layer.source}: {text}")
    for layer in model_files(config):
        for name, provider in layer.data.get("providers", {}).items():
            for text in misspelt([*declared(ProviderConfig)], [(it,) for it in provider]):
                yield _Finding("note", "file", f"{layer.source}, under {name}: {text}")
    try:
        summary = providers.summary_model_name()
        if summary and summary.partition("/")[0] not in providers.extra:
            providers.make_model(summary)
    except ConfigError as error:
        yield _Finding("error", "summary model", str(error))


async def _running(call: SubcommandCall, online: bool) -> tuple[list[_Finding], str | None]:
    findings, model = [], None
    loaded = load_runtime(cwd=call.cwd, trust=call.trust, settings=call.settings, provision=False)
    async with loaded as runtime:
        try:
            findings.append(_Finding("ok", "model", model := full_name(await runtime.model_for())))
        except QiError as error:
            findings.append(_Finding("error", "model", str(error)))
        try:
            await runtime.sessions.list(limit=1)
            findings.append(_Finding("ok", "sessions", "The store can be read."))
        except QiError as error:
            findings.append(_Finding("error", "sessions", str(error)))
        with suppress(InvalidInput):  # the plugin may be off
            for it in (await runtime.command("/mcp")).data if online else ():
                fine = it["state"] in ("connected", "disabled")
                detail = f"{it['name']} is {it['state']}, with {it['tools']} tools."
                findings.append(_Finding("ok" if fine else "error", "MCP", detail))
        findings += [_Finding("note", "notice", it) for it in await runtime.notices()]
    return findings, model


def _server(start: RuntimeBuilder, model: str) -> Iterator[_Finding]:
    providers, (provider, _, id) = Providers(start.config, start.settings), model.partition("/")
    if not (endpoint := providers.endpoint(provider, id)):
        return
    try:
        listed = id in list_models(provider, endpoint)
    except ModelError as error:
        # Some servers have no such list, and work all the same.
        yield _Finding("note" if error.status in (404, 405) else "error", "server", str(error))
    else:
        detail = f"It answers, and {'lists' if listed else 'does not list'} {id}."
        yield _Finding("ok" if listed else "note", "server", detail)
