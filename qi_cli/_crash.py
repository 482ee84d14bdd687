"""What the command does about an error that nothing expected.

On its way here, such an error has left the `async with` of each run and runtime. That has ended
their commands, servers and subagents, and stored the partial answer as interrupted.
"""

import logging
import os
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qi_cli import _output
from qi_core import Context, QiError, events, hookimpl
from qi_core.config import Config
from qi_core.masking import Masker

_MOST_REPORTS = 5
_MOST_SUBAGENTS = 20
_MAYBE_A_KEY = r"(?<=[Bb]earer )\S+|\bsk-[\w.-]{8,}|(?<=://)[^/@\s]+(?=@)"
"""Too broad for a session. A report is passed on, and may quote a key that is half typed in."""
_RESET = "\x1b[<u\x1b[?1049l\x1b[?1000;1003;1004;1006;2004l\x1b[?7;25h\x1b[0m"
"""Undoes the keyboard protocol, the second screen, the mouse, and a hidden cursor."""


_logger = logging.getLogger("qi_cli")
_logger.addHandler(logging.NullHandler())


def report_bug(error: Exception) -> None:
    """Have a `Guard` report an error that a front end has caught, and goes on after."""
    _logger.error("qi goes on after an unexpected error.", exc_info=error)


class Witness:
    """The plugin that knows what was going on."""

    __name__ = "crash_guard"

    def __init__(self) -> None:
        self.config: Config | None = None
        self.ctx: Context | None = None
        self.prompt: str | None = None
        self.tool: dict[str, Any] | None = None
        self.replying = False
        self.subagents: dict[str, str] = {}

    @hookimpl
    def qi_setup(self, config: Config) -> None:
        self.config = config

    @hookimpl
    def qi_event(self, event: events.Event, ctx: Context) -> None:
        if ctx.assignment:
            return self._of_subagent(event)
        match event:
            case events.TextDelta():
                pass
            case events.TurnStart():
                self.ctx, self.replying = ctx, False
            case events.Prompted() | events.Steered():
                self.prompt = event.text
            case events.StepStart() | events.StepEnd():
                self.replying = isinstance(event, events.StepStart)
            case events.ToolStart():
                self.tool = {"name": event.name[:200], "id": event.call_id, "status": "running"}
            case events.ToolEnd() if self.tool and self.tool["id"] == event.call_id:
                self.tool["status"] = event.result.error or "ok"
        return None

    def _of_subagent(self, event: events.Event) -> None:
        if isinstance(event, events.TurnStart | events.TurnEnd | events.TurnFailed):
            usual = "running" if isinstance(event, events.TurnStart) else "failed"
            self.subagents[event.session_id] = getattr(event, "status", usual)
            self.subagents = dict([*self.subagents.items()][-_MOST_SUBAGENTS:])


class Guard(logging.Handler):
    """It also hears of errors that end nothing, and of warnings that no turn could carry."""

    def __init__(self, arguments: Namespace) -> None:
        super().__init__(logging.WARNING)
        self.witness = Witness()
        self._arguments = arguments
        self._holds = getattr(arguments, "interactive", False)
        """Whether a front end has the terminal, so that what there is to say must wait."""
        self._modes = _terminal_modes() if self._holds else None
        self._told: dict[str, None] = {}
        self._reports = 0

    def run(self, command: Callable[[], int]) -> int:
        """Return its exit code, or 1 after a crash. With `crashGuard` off, the error is raised."""
        for name in ("qi_cli", "qi_core", "asyncio"):
            logging.getLogger(name).addHandler(self)
        threading.excepthook = self._thread_failed
        try:
            return command()
        except Exception as error:
            if not self._is_on():
                raise
            self._restore_terminal()
            self._tell(f"Crashed with {self._report(error, fatal=True)}")
            if (ctx := self.witness.ctx) and ctx.session.stored and not self._keeps_nothing:
                where = ", with the same --store" * bool(getattr(self._arguments, "store", None))
                self._tell(f"The session is saved. To go on{where}: qi --session {ctx.session.id}")
            return 1
        finally:
            held, self._holds = self._holds, False
            for text in self._told if held else ():
                _output.say(text)

    def mask(self, text: str) -> str:
        """Take keys out of text: those of the settings and the flags, and what looks like one."""
        if config := self._config():
            config.hide({it: getattr(self._arguments, it, None) for it in ("api_key", "store")})
            text = config.mask(text)
        return re.sub(_MAYBE_A_KEY, Masker.MARK, Masker(shapes=True).mask(text))

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]) and self._is_on():
            self._survive(error)
        elif record.name == "qi_core":
            self._tell(record.getMessage())
        elif logging.lastResort:
            logging.lastResort.handle(record)

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, Exception) and self._is_on():
            self._survive(failure.exc_value)
        else:
            threading.__excepthook__(failure)

    def _survive(self, error: BaseException) -> None:
        self._reports += 1
        if self._reports <= _MOST_REPORTS:
            self._tell(f"Went on after {self._report(error, fatal=False)}")

    def _report(self, error: BaseException, *, fatal: bool) -> str:
        from qi_cli import _crash_report

        return _crash_report.write(error, self.witness, self._config(), self.mask, fatal=fatal)

    def _tell(self, text: str) -> None:
        if text not in self._told and not self._holds:
            _output.say(text)
        self._told[text] = None

    @property
    def _keeps_nothing(self) -> bool:
        return any(getattr(self._arguments, it, False) for it in ("no_session", "ephemeral"))

    def _config(self) -> Config | None:
        """The settings may be what has crashed."""
        with suppress(Exception):
            trust = getattr(self._arguments, "trust", None)
            self.witness.config = self.witness.config or Config(trust=trust)
        return self.witness.config

    def _is_on(self) -> bool:
        with suppress(QiError):
            for layer in (config.layers("crashGuard") if (config := self._config()) else ())[-1:]:
                return layer.read(bool, "crashGuard")
        return True

    def _restore_terminal(self) -> None:
        """Only if the front end has not, since leaving the second screen moves the cursor."""
        if self._modes and _terminal_modes() not in (None, self._modes):
            import termios

            with suppress(OSError, termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)
                os.write(1, _RESET.encode())


def _terminal_modes() -> list[Any] | None:
    if sys.platform == "win32" or not (os.isatty(0) and os.isatty(1)):
        return None
    import termios

    with suppress(termios.error):
        return termios.tcgetattr(0)
    return None
