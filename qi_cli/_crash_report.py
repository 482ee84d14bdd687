"""The file that says what a crash interrupted. It has no variables, source lines or arguments."""

import hashlib
import json
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qi_cli import __version__
from qi_core import QiError
from qi_core.config import Config
from qi_core.extensions import AuditLog, mode_of

if TYPE_CHECKING:
    from qi_cli._crash import Witness

_KEPT_REPORTS = 100
_MOST_ERRORS, _MOST_FRAMES, _MESSAGE_CHARS = 20, 60, 2000


def write(
    error: BaseException,
    witness: "Witness",
    config: Config | None,
    mask: Callable[[str], str],
    *,
    fatal: bool,
) -> str:
    """Write the report and a line in the audit log. Return the error and where to read more."""
    errors = [_described(it, mask) for it in islice(_chain(error), _MOST_ERRORS)]
    kind, message, frames = errors[0].values()
    summary = f"{kind}: {message[:300]}".rstrip(" .:")
    why = "the settings cannot be read"
    if config:
        report = {**_process(), "fatal": fatal, **_work(witness, config), "errors": errors}
        with suppress(QiError):
            data = {"error": kind, "crash": True}
            AuditLog.from_config(config).record(
                "error", data, session=report["sessionId"], text=message
            )
        try:
            return f"{summary}. The report is in {_save(report, config.user_folder / 'crashes')}"
        except OSError as failure:
            why = str(failure.strerror)
    return f"{summary}, at {' in '.join(frames[-1:])}. There is no report, since {why}."


def _save(report: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    session = re.sub(r"[^\w.-]", "_", report["sessionId"] or "none")[:100]
    file = folder / f"crash-{session}-{re.sub(r'[-:]|[+].*', '', report['time'])}.json"
    file.touch(0o600)
    file.write_text(json.dumps(report, indent=2) + "\n")
    with suppress(OSError):  # a supervisor may start a crashing process for ever
        for old in sorted(folder.glob("crash-*.json"), key=os.path.getmtime)[:-_KEPT_REPORTS]:
            old.unlink()
    return file


def _process() -> dict[str, Any]:
    peak = None
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "version": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "pid": os.getpid(),
        "peakMemoryBytes": peak,
    }


def _work(witness: "Witness", config: Config) -> dict[str, Any]:
    ctx, prompt = witness.ctx, witness.prompt
    mode = None
    with suppress(Exception):  # A damaged session may be the cause of the crash.
        mode = mode_of(ctx.session) if ctx else None
    servers: dict[str, Any] = {}
    with suppress(QiError):
        for layer in config.layers("mcpServers"):
            servers |= layer.read(dict[str, Any], "mcpServers")
    return {
        "sessionId": ctx and ctx.session.id,
        "cwd": str(config.cwd),
        "model": ctx and f"{ctx.model.provider}/{ctx.model.name}",
        "mode": mode,
        "lastPrompt": prompt
        and {"chars": len(prompt), "sha256": hashlib.sha256(prompt.encode()).hexdigest()},
        "lastTool": witness.tool,
        "replyInterrupted": witness.replying,
        "subagents": witness.subagents,
        "mcpServers": [*servers],
    }


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield it, and then those that it holds or that led to it."""
    errors = [error]
    for it in errors:
        yield it
        held = it.exceptions if isinstance(it, BaseExceptionGroup) else ()
        # A context that was suppressed may be the very thing that quotes a key.
        cause = it.__cause__ or (None if it.__suppress_context__ else it.__context__)
        errors += [other for other in (*held, cause) if other and other not in errors]


def _described(error: BaseException, mask: Callable[[str], str]) -> dict[str, Any]:
    frames = [
        f"{frame.f_code.co_filename}:{line} {frame.f_code.co_qualname}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    message = ""
    with suppress(Exception):
        message = mask(str(error))[:_MESSAGE_CHARS]
    return {"type": type(error).__name__, "message": message, "frames": frames[-_MOST_FRAMES:]}
