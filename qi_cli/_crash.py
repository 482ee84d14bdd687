"""Handling of unexpected errors: restoring the terminal, telling the user and writing a report.

By the time such an error arrives here, it has left the `async with` block of every run and
runtime. That has stopped their commands, servers and subagents, and has stored the partial answer
as interrupted. A report contains no variables, source lines or arguments.
"""

import json
import logging
import os
import re
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from qi_cli import _output
from qi_core import Context, QiError, __version__, events, hookimpl
from qi_core.config import Config
from qi_core.masking import Masker

_MAX_NONFATAL_REPORTS = 5
_MAX_REPORT_FILES = 100
_MAX_SUBAGENTS = 20
_MAX_ERRORS = 20
_MAX_FRAMES = 60
_MAX_MESSAGE_CHARS = 2000
_RESET_TERMINAL = "\x1b[<u\x1b[?1049l\x1b[?1000;1003;1004;1006;2004l\x1b[?7;25h\x1b[0m"
"""Turns off the keyboard protocol, the alternate screen and the mouse, and shows the cursor."""

_logger = logging.getLogger("qi_cli")
_logger.addHandler(logging.NullHandler())


def report_bug(error: Exception) -> None:
    """Have the `CrashGuard` report an error that a front end has caught and survived."""
    _logger.error("qi continues after an unexpected error.", exc_info=error)


class CrashContext:
    """The plugin that records what the agent is doing, for a crash report."""

    __name__ = "crash_guard"

    def __init__(self) -> None:
        self.config: Config | None = None
        self.ctx: Context | None = None
        self.last_prompt: str | None = None
        self.last_tool: dict[str, Any] | None = None
        self.is_replying = False
        self.subagent_statuses: dict[str, str] = {}

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self.config = config

    @hookimpl
    def qi_event(self, event: events.Event, ctx: Context) -> None:
        if ctx.assignment:
            self._record_subagent(event)
            return
        match event:
            case events.TextDelta():  # The most frequent event skips the other cases.
                pass
            case events.TurnStart():
                self.ctx = ctx
                self.is_replying = False
            case events.Prompted() | events.Steered():
                self.last_prompt = event.text
            case events.StepStart() | events.StepEnd():
                self.is_replying = isinstance(event, events.StepStart)
            case events.ToolStart():
                name = event.name[:200]
                self.last_tool = {"name": name, "id": event.call_id, "status": "running"}
            case events.ToolEnd() if self.last_tool and self.last_tool["id"] == event.call_id:
                self.last_tool["status"] = event.result.error or "ok"

    def _record_subagent(self, event: events.Event) -> None:
        if isinstance(event, events.TurnStart | events.TurnEnd | events.TurnFailed):
            default = "running" if isinstance(event, events.TurnStart) else "failed"
            self.subagent_statuses[event.session_id] = getattr(event, "status", default)
            self.subagent_statuses = dict(list(self.subagent_statuses.items())[-_MAX_SUBAGENTS:])


class CrashGuard(logging.Handler):
    """Runs the command, and reports any unexpected error that ends it.

    As a logging handler, the guard also receives errors that are not fatal, and warnings that the
    library could not deliver through a turn's events.
    """

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(logging.WARNING)
        self.context = CrashContext()
        self._arguments = arguments
        self._defers_notices = getattr(arguments, "interactive", False)
        """Whether a front end owns the terminal, so that notices must wait until it exits."""
        self._terminal_modes = _get_terminal_modes() if self._defers_notices else None
        self._notices: dict[str, None] = {}
        """Every notice so far, as an ordered set."""
        self._nonfatal_errors = 0

    def run(self, command: Callable[[], int]) -> int:
        """Return the command's exit code, or 1 after a crash.

        If the setting `crashGuard` is off, the error is raised instead.
        """
        for name in ("qi_cli", "qi_core", "asyncio"):
            logging.getLogger(name).addHandler(self)
        threading.excepthook = self._on_thread_error
        try:
            return command()
        except Exception as error:
            if not self._is_enabled():
                raise
            self._restore_terminal()
            self._notify(f"Crashed with {self._write_report(error, fatal=True)}")
            self._explain_how_to_continue()
            return 1
        finally:
            if self._defers_notices:
                self._defers_notices = False
                for text in self._notices:
                    _output.print_notice(text)

    def mask(self, text: str) -> str:
        """Redact the keys of the settings and the flags, and anything that looks like a key."""
        if config := self._load_config():
            config.hide({name: self._flag(name) for name in ("api_key", "store")})
            text = config.mask(text)
        return Masker(shapes=True, broad=True).mask(text)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and self._is_enabled():
            is_in_plugin = record.name == "qi_core"
            self._report_nonfatal(error, record.getMessage() if is_in_plugin else None)
        elif record.name == "qi_core":
            self._notify(record.getMessage())
        elif logging.lastResort:
            logging.lastResort.handle(record)

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, Exception) and self._is_enabled():
            self._report_nonfatal(failure.exc_value)
        else:
            threading.__excepthook__(failure)

    def _report_nonfatal(self, error: BaseException, what_failed: str | None = None) -> None:
        self._nonfatal_errors += 1
        if self._nonfatal_errors <= _MAX_NONFATAL_REPORTS:
            summary = self._write_report(error, fatal=False)
            self._notify(f"{what_failed or 'Continued after'} {summary}")

    def _write_report(self, error: BaseException, *, fatal: bool) -> str:
        """Write a report and an audit event. Return a summary that says where the report is."""
        from qi_core.extensions import AuditLog

        config = self._load_config()
        chain = islice(_walk_error_chain(error), _MAX_ERRORS)
        errors = [_describe_error(link, self.mask) for link in chain]
        first = errors[0]
        summary = f"{first['type']}: {first['message'][:300]}".rstrip(" .:")
        obstacle = "the settings cannot be read"
        if config:
            report = {
                **_describe_process(),
                "fatal": fatal,
                **_describe_work(self.context, config),
                "errors": errors,
            }
            with suppress(QiError):
                data = {"error": first["type"], "crash": True}
                AuditLog.from_config(config).record(
                    "error", data, session=report["sessionId"], text=first["message"]
                )
            try:
                file = _save_report(report, config.user_folder / "crashes")
            except OSError as failure:
                obstacle = str(failure.strerror)
            else:
                return f"{summary}. The report is in {file}"
        last_frame = first["frames"][-1] if first["frames"] else ""
        return f"{summary}, at {last_frame}. There is no report, since {obstacle}."

    def _explain_how_to_continue(self) -> None:
        ctx = self.context.ctx
        is_in_memory = self._flag("no_session") or self._flag("ephemeral")
        if ctx and ctx.session.stored and not is_in_memory:
            store = ", with the same --store" if self._flag("store") else ""
            self._notify(f"The session is saved. To continue{store}: qi --session {ctx.session.id}")

    def _notify(self, text: str) -> None:
        """Print a notice once, either now or when the front end has exited."""
        if text not in self._notices and not self._defers_notices:
            _output.print_notice(text)
        self._notices[text] = None

    def _flag(self, name: str) -> Any:
        """Return the value of a flag, or None if this subcommand has no such flag."""
        return getattr(self._arguments, name, None)

    def _load_config(self) -> Config | None:
        """Return the settings, or None if they cannot be read, which may be why qi crashed."""
        with suppress(Exception):
            self.context.config = self.context.config or Config(trust=self._flag("trust"))
        return self.context.config

    def _is_enabled(self) -> bool:
        with suppress(QiError):
            config = self._load_config()
            if config and (layers := config.layers("crashGuard")):
                return layers[-1].read(bool, "crashGuard")
        return True

    def _restore_terminal(self) -> None:
        """Restore the terminal, unless the front end already has.

        Leaving the alternate screen a second time would move the cursor.
        """
        if self._terminal_modes and _get_terminal_modes() not in (None, self._terminal_modes):
            import termios

            with suppress(OSError, termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._terminal_modes)
                os.write(1, _RESET_TERMINAL.encode())


def _get_terminal_modes() -> list[Any] | None:
    if sys.platform == "win32" or not (os.isatty(0) and os.isatty(1)):
        return None
    import termios

    with suppress(termios.error):
        return termios.tcgetattr(0)
    return None


# The functions below import what only they need, since every start of `qi` loads this module.


def _save_report(report: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    session = re.sub(r"[^\w.-]", "_", report["sessionId"] or "none")[:100]
    timestamp = re.sub(r"[-:]|[+].*", "", report["time"])
    file = folder / f"crash-{session}-{timestamp}.json"
    file.touch(0o600)
    file.write_text(json.dumps(report, indent=2) + "\n")
    # Old reports are deleted, since a supervisor may restart a crashing process for ever.
    with suppress(OSError):
        for old in sorted(folder.glob("crash-*.json"), key=os.path.getmtime)[:-_MAX_REPORT_FILES]:
            old.unlink()
    return file


def _describe_process() -> dict[str, Any]:
    import platform

    peak_memory = None
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "version": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "pid": os.getpid(),
        "peakMemoryBytes": peak_memory,
    }


def _describe_work(context: CrashContext, config: Config) -> dict[str, Any]:
    """Describe what the agent was doing. The prompt appears only as a length and a hash."""
    import hashlib

    from qi_core.extensions import mode_of

    ctx = context.ctx
    prompt = context.last_prompt
    mode = None
    with suppress(Exception):  # A damaged session may be the cause of the crash.
        mode = mode_of(ctx.session) if ctx else None
    servers: dict[str, Any] = {}
    with suppress(QiError):
        for layer in config.layers("mcpServers"):
            servers |= layer.read(dict[str, Any], "mcpServers")
    fingerprint: object = prompt
    if prompt:
        fingerprint = {"chars": len(prompt), "sha256": hashlib.sha256(prompt.encode()).hexdigest()}
    return {
        "sessionId": ctx.session.id if ctx else None,
        "cwd": str(config.cwd),
        "model": f"{ctx.model.provider}/{ctx.model.name}" if ctx else None,
        "mode": mode,
        "lastPrompt": fingerprint,
        "lastTool": context.last_tool,
        "replyInterrupted": context.is_replying,
        "subagents": context.subagent_statuses,
        "mcpServers": list(servers),
    }


def _walk_error_chain(first: BaseException) -> Iterator[BaseException]:
    """Yield an error, and then the errors that it groups or that caused it, breadth first."""
    errors = [first]
    for error in errors:
        yield error
        related = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
        if error.__cause__:
            related.append(error.__cause__)
        # A context may have been suppressed precisely because it quotes a key.
        elif error.__context__ and not error.__suppress_context__:
            related.append(error.__context__)
        errors += [other for other in related if other not in errors]


def _describe_error(error: BaseException, mask: Callable[[str], str]) -> dict[str, Any]:
    frames = [
        f"{frame.f_code.co_filename}:{line} {frame.f_code.co_qualname}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    message = ""
    with suppress(Exception):
        message = mask(str(error))[:_MAX_MESSAGE_CHARS]
    return {"type": type(error).__name__, "message": message, "frames": frames[-_MAX_FRAMES:]}
