"""`qi update`, and the word that a later start has on it."""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from qi_core.commands import CommandLine, Outcome, Terminal
from qi_core.config import Config, Root
from qi_core.errors import ConfigError
from qi_core.extensions._shared.parser import Parser
from qi_core.workspaces import replace_file

_NAME = "qi-core"


def run(call: CommandLine) -> Outcome:
    about = "Install qi again, from the folder, git URL or archive that this copy came from."
    parser = Parser(prog="qi update", description=about)
    parser.add_argument("--dry-run", action="store_true", help="only show the commands")
    dry_run = parser.parse_args(call.words).dry_run
    source, before = _source(), _version()
    commands = _commands(source)
    pull = "This takes the folder as it is. Pull there first, for newer code."
    notices, data = [pull] * ("dir_info" in source), {"commands": commands, "from": before}
    if dry_run:
        return Outcome(text="\n".join(map(shlex.join, commands)), notices=notices, data=data)
    with suppress(ConfigError):  # broken settings may be the very reason to update
        _remember(Config(call.cwd, trust=False).user_folder, before, replace=False)
    for command in commands:
        if code := _install(command, call.terminal):
            raise ConfigError(f"The update failed, with exit code {code}. Its output says why.")
    now = _version()
    text = f"Installed {now} again." if now == before else f"Updated from {before} to {now}."
    return Outcome(text=text, notices=notices, data={**data, "to": now})


def version_change_notice(user_folder: Path) -> str | None:
    """Return a line if this copy's version has changed since the last call. It blocks."""
    with suppress(ConfigError):
        before = _remember(user_folder, now := _version(), replace=True)
        if before not in (None, now):
            return f"qi has changed from {before} to {now}."
    return None


def _remember(folder: Path, version: str, *, replace: bool) -> str | None:
    """Return the version that was known. Several environments may share an agent folder."""
    file, known = folder / "last-version.json", {}
    with suppress(ConfigError):
        known = Root(file).read_json(file, dict[str, str])
    before = known.get(sys.prefix)
    if before is None or (replace and before != version):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(file, json.dumps({**known, sys.prefix: version}, indent=2).encode())
        except OSError:
            return None  # or it would be said at every start
    return before


def _installed() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(_NAME)
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError("This copy was not installed. Update the folder that it is in.") from None


def _recorded() -> dict[str, Any]:
    """What the installer noted of the source, as PEP 610 has it."""
    return dict(json.loads(_installed().read_text("direct_url.json") or "{}"))


def _version() -> str:
    commit = _recorded().get("vcs_info", {}).get("commit_id")
    return _installed().version + (f" ({commit[:9]})" if commit else "")


def _source() -> dict[str, Any]:
    if "url" not in (source := _recorded()):
        raise ConfigError(
            "This copy does not say where it came from, and a package of its name on an index is "
            "someone else's. Install it again yourself, from its folder or git URL."
        )
    return source


def _commands(source: dict[str, Any]) -> list[list[str]]:
    from urllib.request import url2pathname

    url, extras = source["url"], f"[{','.join(names)}]" if (names := _extras()) else ""
    inside = source.get("subdirectory")
    path = url2pathname(urlsplit(url).path)
    if url.startswith("file:") and not os.path.exists(path):
        raise ConfigError(
            f"This copy came from {path}, which is gone. Install it from a new clone."
        )
    if source.get("dir_info", {}).get("editable"):
        return [[*_installer(), "--editable", str(Path(path, inside or "")) + extras]]
    if vcs := source.get("vcs_info"):
        revision = vcs.get("requested_revision")
        url = url.replace("file:///", "file://localhost/", 1)  # an older pip wants a host here
        url = f"{vcs['vcs']}+{url}" + (f"@{revision}" if revision else "")
    wanted = f"{_NAME}{extras} @ {url}" + (f"#subdirectory={inside}" if inside else "")
    # The first brings what the new code needs, but may skip the code if its number is the same.
    return [[*_installer(), wanted], [*_installer(), "--force-reinstall", "--no-deps", wanted]]


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        # Without -P, a folder named pip in the current one would be run.
        return [sys.executable, "-P", "-m", "pip", "install", "--quiet"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", sys.executable]
    raise ConfigError(f"There is no pip or uv. Run: {shlex.quote(sys.executable)} -m ensurepip")


def _extras() -> list[str]:
    """No installer records them, so take each that is met as it stands.

    One that only has packages of the right names may be the host's, in versions that it needs.
    """
    from packaging.requirements import Requirement

    def is_met(wanted: Requirement) -> bool:
        found = next(iter(importlib.metadata.distributions(name=wanted.name)), None)
        return bool(found and wanted.specifier.contains(found.version, prereleases=True))

    every = [*map(Requirement, _installed().requires or ())]
    met = [
        name
        for name in _installed().metadata.get_all("Provides-Extra") or ()
        if all(is_met(it) for it in every if it.marker and it.marker.evaluate({"extra": name}))
    ]
    return ["all"] if "all" in met else met


def _install(command: Sequence[str], terminal: Terminal) -> int:
    terminal.say(shlex.join(command))
    # Not in the project, whose uv.toml could name an index of its own.
    with subprocess.Popen(
        command,
        cwd=sys.prefix,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            terminal.say(line.rstrip())
    return process.returncode
