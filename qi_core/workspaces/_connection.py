"""Running a script in the shell that a command such as `ssh HOST` leads to.

The command gets only one more argument, `sh`, and the script goes to its standard input. So it does
not matter whether the command passes its arguments on as they are or has a shell parse them again,
and no value shows in a list of processes.

The script marks the start and the end of its output on both streams. Whatever is outside the marks
comes from the command or from a login script. Only the last mark says how the script ended, so a
failed connection cannot be taken for a result.
"""

import asyncio
import os
import re
from collections.abc import Callable, Sequence

from qi_core._util.aio import describe_error
from qi_core.errors import WorkspaceError
from qi_core.workspaces._local import INHERITED_VARIABLES
from qi_core.workspaces._process import run_process

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
"""The names that a shell can set and remove."""

_NOISE_BYTES = 64_000
_DETAIL_LINES = 3
_DETAIL_CHARS = 500

_OPENING = rb"""qi_token=%s
mark() { printf '\001%%s%%s\002' "$qi_token" "$1"; }
finish() { mark "$1"; mark "$1" >&2; exit 0; }
mark ''; mark mixed >&2; [ ! -t 0 ] || exit 1
for qi_name in ${QI_HOST_VARIABLES-}; do command unset "$qi_name" 2>/dev/null; done
"""
"""The start of every script.

QI_HOST_VARIABLES arrives only where the host's whole environment does, as it does with `env`.

If the two streams are one, as on a terminal, the mark that starts the errors ends the output.
"""


class _Finished(Exception):
    """The script has ended, and all of its output has arrived."""


class _MarkedStream:
    """One output stream of the command, which passes on only what is between the two marks."""

    def __init__(self, token: bytes, output: Callable[[bytes], None]) -> None:
        self._token = token
        self._output = output
        self._pending = b""
        self._noise = b""
        self.has_started = False
        self.status: str | None = None
        """The text of the last mark, once that has arrived."""

    def add(self, data: bytes) -> None:
        mark = b"\1" + self._token
        self._pending += data
        while self._pending and self.status is None:
            start = self._pending.find(mark)
            if start < 0:
                # The data may end with the first bytes of a mark.
                start = self._pending.rfind(b"\1", -len(mark))
                if start < 0 or not mark.startswith(self._pending[start:]):
                    start = len(self._pending)
            before, self._pending = self._pending[:start], self._pending[start:]
            if not self.has_started:
                self._noise += before[: _NOISE_BYTES - len(self._noise)]
            elif before:
                self._output(before)
            text, is_whole, after = self._pending[len(mark) :].partition(b"\2")
            if not is_whole:
                return
            self._pending = after
            if self.has_started:
                self.status = text.decode(errors="replace")
            self.has_started = True

    def noise(self) -> str:
        """Return what came before the script's output, unless that is an echo of the script."""
        return "" if self._token in self._noise else self._noise.decode(errors="replace")


class Connection:
    """A way to run scripts behind a command. Each script runs the command once."""

    def __init__(self, prefix: Sequence[str], timeout: float) -> None:
        self._prefix = prefix
        self._timeout = timeout
        self.program = prefix[0]
        """The only word of the command that a message may show, since another could be a key."""

    async def run(
        self,
        script: bytes,
        output: Callable[[bytes], None],
        errors: Callable[[bytes], None] | None = None,
        *,
        may_take_long: bool = False,
    ) -> tuple[str, str]:
        """Run a script. Return the status that it gave to `finish`, and the end of its errors.

        Args:
            errors: Gets the script's standard error, of which nothing is then returned.
            may_take_long: Whether the time limit ends once the script has started.

        Raises:
            WorkspaceError: The script did not start, or was not heard to finish.
        """
        token = os.urandom(16).hex().encode()
        messages = bytearray()
        deadline = asyncio.timeout(self._timeout)
        callback_errors: list[Exception] = []

        def keep_message(data: bytes) -> None:
            messages.extend(data)
            del messages[:-_NOISE_BYTES]

        stdout = _MarkedStream(token, output)
        stderr = _MarkedStream(token, errors or keep_message)

        def receive(stream: _MarkedStream, data: bytes) -> None:
            try:
                stream.add(data)
            except Exception as error:
                callback_errors.append(error)
                raise _Finished from None
            if may_take_long and stream.has_started and not deadline.expired():
                deadline.reschedule(None)
            if stdout.status == "mixed" or (stdout.status and stderr.status):
                raise _Finished

        # A shell reads to the closing brace before it runs anything, so a script that is cut short
        # does nothing.
        whole_script = b"".join([_OPENING % token, b"{\n", script, b"\nexit 1\n}\n"])
        problem = ""
        try:
            async with deadline:
                code = await run_process(
                    [*self._prefix, "sh"],
                    ".",
                    _host_environment(),
                    whole_script,
                    lambda data: receive(stdout, data),
                    lambda data: receive(stderr, data),
                    is_connection=True,
                )
            problem = f"ended with exit code {code}"
        except _Finished:
            pass
        except TimeoutError:
            problem = f"gave no answer in {self._timeout:g} s"
        except OSError as error:
            problem = f"cannot be started ({error.strerror or describe_error(error)})"
        if callback_errors:
            raise callback_errors[0]
        if stdout.status == "mixed":
            raise WorkspaceError(
                f"{self.program} mixes errors into its output, which would garble files. "
                "Take out any -t or 2>&1."
            )
        if not stdout.status:
            raise _failure(f"{self.program} {problem}", stdout, stderr, messages)
        return stdout.status, messages.decode(errors="replace")


def _failure(
    problem: str, stdout: _MarkedStream, stderr: _MarkedStream, messages: bytearray
) -> WorkspaceError:
    """Return the error for a script that did not finish, with what the command said about it."""
    if stdout.has_started:
        opening = "The connection to the workspace was lost, so the outcome is unknown"
        detail = _last_lines(messages.decode(errors="replace"))
    else:
        opening = "The workspace cannot be reached"
        detail = _last_lines(stderr.noise() or stdout.noise()) or (
            "It must run sh and pass standard input on to it, as `docker exec -i NAME` does."
        )
    return WorkspaceError(f"{opening}: {problem}. {detail}".strip())


def _host_environment() -> dict[str, str]:
    """Return this process's variables, and a list of those that the script must not pass on."""
    variables = {name: value for name, value in os.environ.items() if VARIABLE_NAME.fullmatch(name)}
    private = {*variables, "QI_HOST_VARIABLES"} - {*INHERITED_VARIABLES, "IFS"}
    return {**variables, "QI_HOST_VARIABLES": " ".join(sorted(private))}


def _last_lines(text: str) -> str:
    return " ".join(text.strip().splitlines()[-_DETAIL_LINES:])[-_DETAIL_CHARS:]
