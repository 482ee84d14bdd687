"""What plugins add to a chat's status, dialogs and completions through their commands."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from qi_core import PendingCall, Session
from qi_core._session.transcript import one_line
from qi_core._util.aio import describe_error
from qi_core.commands import Command, PluginStatus, Question
from qi_core.events import Notice


class PluginDisplays:
    """Calls the functions in the `CommandUI` of each plugin's command.

    The commands are listed once for each runtime, because listing them reads folders and the status
    is refreshed after each step. A function that fails is skipped, with one warning.
    """

    def __init__(self, commands: Sequence[Command], warn: Callable[[str], None]) -> None:
        self.completions = {command.name: command.completions for command in commands}
        uis = {command.name: command.ui for command in commands if command.ui}
        self._status = {name: ui.status for name, ui in uis.items() if ui.status}
        self._review = {name: ui.review for name, ui in uis.items() if ui.review}
        self._suggest = {name: ui.suggest for name, ui in uis.items() if ui.suggest}
        self._replaced_notices = {ui.replaces_notice for ui in uis.values()}
        self._warn = warn
        self._failed: set[tuple[str, str]] = set()

    def status(self, session: Session) -> PluginStatus:
        """Return what all the plugins show about a session, as text that is safe to draw."""
        mode = ""
        tasks: list[tuple[str, str]] = []
        details = []
        for name, function in self._status.items():
            with self._warning_on_failure(name, "status"):
                status = function(session)
                mode = mode or one_line(status.mode)
                tasks += [(one_line(label), one_line(state)) for label, state in status.tasks]
                if status.detail:
                    details.append(one_line(status.detail))
        return PluginStatus(mode=mode, tasks=tasks, detail=" · ".join(details))

    def review(self, call: PendingCall) -> Question | None:
        """Return a plugin's own dialog for a pending call, if a plugin has one."""
        return self._first_question("review", self._review, call)

    def suggest(self, session: Session, prompt: str) -> Question | None:
        """Return the dialog that a plugin wants to show before a prompt is sent, if any."""
        return self._first_question("suggest", self._suggest, session, prompt)

    def replaces(self, notice: Notice) -> bool:
        """Return whether the chat makes a notice's suggestion in a dialog instead."""
        return notice.text in self._replaced_notices

    def _first_question(
        self, field: str, functions: dict[str, Any], *arguments: object
    ) -> Question | None:
        for name, function in functions.items():
            with self._warning_on_failure(name, field):
                question = function(*arguments)
                if isinstance(question, Question):
                    return question
                if question is not None:
                    raise TypeError(f"expected a Question or None, not {type(question).__name__}")
        return None

    @contextmanager
    def _warning_on_failure(self, command_name: str, field: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (command_name, field) not in self._failed:
                self._failed.add((command_name, field))
                self._warn(
                    f"The {field} function of /{command_name} failed: {describe_error(error)}"
                )
