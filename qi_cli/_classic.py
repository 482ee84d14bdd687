"""`qi --classic`: a chat in plain lines. It reads in the main thread, as readline needs."""

import asyncio
import base64
import concurrent.futures
import signal
import string
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from types import ModuleType
from typing import NoReturn, TypeVar

import anyio.from_thread

from qi_cli import __version__
from qi_cli._output import as_columns, inert, one_line, put
from qi_core import Prompt
from qi_core.chat import Answer, Block, Chat, ChatSettings, Dialog, Status, View, join_prompts

T = TypeVar("T")

_KEYS = {
    "enter": "Send. A backslash at the end of a line adds another",
    "tab": "Complete a command or an @path",
    "up, down, ctrl+r": "Recall earlier input",
    "ctrl+c": "Interrupt the turn",
    "ctrl+d": "Quit",
}
_LISTED = 20
_PROGRESS_SECONDS = 1
_Question = tuple[Dialog, concurrent.futures.Future[Answer | None]]


def run(connect: Callable[[View, Mapping[str, str]], Chat], settings: ChatSettings) -> int:
    def leave(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal sends it twice
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise SystemExit(128 + number)

    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, leave)
    if not settings.quiet_startup and sys.stdin.isatty():
        put(f"qi {__version__}. /help lists the commands, and ctrl+d quits.\n")
    screen = _Screen(settings)
    with anyio.from_thread.start_blocking_portal() as portal:
        chat = portal.call(connect, screen, _KEYS)
        serving = portal.start_task_soon(chat.run)
        serving.add_done_callback(lambda _: screen.turns.put(None))
        try:
            _Keyboard(chat, screen, portal, serving).read()
        except SystemExit as signalled:
            screen.write("")
            return int(signalled.code or 0)
        finally:
            serving.cancel()
    return 0


class _Screen:
    """The `View`. A line that is written cannot change, so it shows only what is new."""

    def __init__(self, settings: ChatSettings) -> None:
        self.turns: SimpleQueue[_Question | None] = SimpleQueue()
        """What the keyboard is wanted for: a question, or with None the next line."""
        self.status, self.draft = Status(), Prompt("")
        self._hides_thinking = settings.hide_thinking_block
        self._shown: dict[str, str] = {}
        self._progress: dict[str, str] = {}
        """The newest line of each running call, while it waits to be written."""
        self._open: str | None = None
        """The key of the block whose last line is not ended."""

    def reset(self, blocks: Sequence[Block]) -> None:
        self._shown, self._progress = {}, {}
        for block in blocks:
            if block.kind == "user" and not block.folded:
                self.write(f"\n> {block.text}")
            self.show(block)

    def show(self, block: Block) -> None:
        if block.kind == "assistant" or (block.kind == "thinking" and not self._hides_thinking):
            self._stream(block)
        elif block.kind == "tool" and block.running:
            if block.key not in self._shown:
                self.write(f"[{block.title}] {block.subject}")
                self._shown[block.key] = ""
            if block.folded and not block.problem:  # the others' output is written at their end
                self._note_progress(block)
        elif block.kind != "thinking" and (block.kind != "user" or block.folded):
            self.write(_as_text(block, named=self._shown.pop(block.key, None) is not None))

    def _note_progress(self, block: Block) -> None:
        """The line waits a moment, so that a quick call writes none and a busy one few."""
        whole_lines = block.text.rpartition("\n")[0].rstrip()
        if newest := whole_lines.rpartition("\n")[2]:
            if block.key not in self._progress:
                loop = asyncio.get_running_loop()
                loop.call_later(_PROGRESS_SECONDS, self._write_progress, block.key)
            self._progress[block.key] = newest

    def _write_progress(self, key: str) -> None:
        newest = self._progress.pop(key, "")
        if newest and self._shown.get(key, newest) != newest:  # it still runs, and this is news
            self._shown[key] = newest
            self.write(f"  {newest:.200}")

    def _stream(self, block: Block) -> None:
        before = self._shown.pop(block.key, "")
        if new := block.text.removeprefix(before):
            if self._open != block.key:
                self.write("")
                put("(thinking) " if block.kind == "thinking" else "")
            put(new)
            self._open = block.key
        if block.running:
            self._shown[block.key] = block.text
        elif self._open == block.key:
            self.write("")

    def write(self, text: str) -> None:
        put("\n" * (self._open is not None) + (f"{text}\n" if text else ""))
        self._open = None

    def report(self, status: Status) -> None:
        if status.tasks != self.status.tasks and status.tasks:
            done = sum(state == "completed" for _, state in status.tasks)
            self.write(f"Tasks: {done} of {len(status.tasks)} done.")
        self.status = status

    async def ask(self, dialog: Dialog) -> Answer | None:
        self.turns.put((dialog, answer := concurrent.futures.Future[Answer | None]()))
        return await asyncio.wrap_future(answer)

    def edit(self, prompt: Prompt) -> None:
        self.draft = join_prompts(self.draft, prompt)

    def copy(self, text: str) -> None:
        if sys.stdout.isatty():
            put(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a")


def _as_text(block: Block, *, named: bool = False) -> str:
    """`named`: it is a tool's, and its first line has been written."""
    title = f"{block.kind}: {block.title}" if block.kind in ("warning", "error") else block.title
    if block.kind == "tool":
        title = "" if named else f"[{block.title}] {block.subject}"
        title += f"\n  {block.problem}: {one_line(block.text):.200}" if block.problem else ""
    if block.folded:
        return {"tool": title.lstrip("\n"), "note": ""}.get(block.kind, f"({title})")
    details = [block.command if block.command != block.subject else "", block.details, *block.diff]
    table = as_columns(block.rows) if block.rows else ""
    return "\n".join(filter(None, [title.lstrip("\n"), *details, table, block.text.rstrip("\n")]))


def _hints(dialog: Dialog, count: int) -> str:
    hints = ["Type a number." if count else "", "Words search." if dialog.field else ""]
    hints += ["Or reply in words."] * dialog.takes_reply
    hints.append(f"An empty line: {dialog.escape}.")
    if dialog.keys:
        hints.append(f"Or type one of these, then any number: {', '.join(dialog.keys.values())}.")
    return " ".join(filter(None, hints))


class _Keyboard:
    def __init__(
        self,
        chat: Chat,
        screen: _Screen,
        portal: anyio.from_thread.BlockingPortal,
        serving: concurrent.futures.Future[None],
    ) -> None:
        self._chat, self._screen, self._portal, self._serving = chat, screen, portal, serving
        self._readline: ModuleType | None = None
        self._matches: list[str] = []
        self._unread = ""
        with suppress(ImportError):
            import readline

            self._readline = readline if sys.stdin.isatty() else None
            readline.set_auto_history(False)
            readline.set_completer_delims("")
            readline.set_completer(self._complete)
            readline.parse_and_bind("tab: complete")

    def read(self) -> None:
        while self._wait():
            draft, self._screen.draft = self._screen.draft, Prompt("")
            mode = "plan" if self._screen.status.mode == "plan" else ""
            try:
                text = self._line(f"\n{mode}> ", draft.text, self._chat.recall())
                while text.endswith("\\"):
                    text = f"{text[:-1]}\n{self._line('. ')}"
            except EOFError:
                return put("\n")
            except KeyboardInterrupt:
                put("\nTo quit, press ctrl+d.\n")
            else:
                self._portal.call(self._chat.submit, Prompt(text, attachments=draft.attachments))
        return self._serving.result()

    def _wait(self) -> bool:
        """Put the chat's questions until it is idle, and return whether it goes on."""
        self._portal.start_task_soon(self._chat.idle).add_done_callback(
            lambda _: self._screen.turns.put(None)
        )
        while True:
            try:
                if (question := self._screen.turns.get()) is None:
                    return not self._serving.done()
                with suppress(concurrent.futures.InvalidStateError):
                    question[1].set_result(self._ask(question[0]))
            except KeyboardInterrupt:
                if self._chat.session is None:
                    raise
                self._portal.call(self._chat.interrupt)

    def _ask(self, dialog: Dialog) -> Answer | None:
        write = self._screen.write
        write("\n".join(["", dialog.title, *map(_as_text, dialog.body)]))
        if dialog.grants and sys.stdin.isatty() and sys.platform != "win32":
            import termios

            termios.tcflush(0, termios.TCIFLUSH)  # what was typed ahead is no answer to this
        with suppress(EOFError, KeyboardInterrupt):
            if dialog.field and not dialog.options and not dialog.keys:
                return Answer(text=self._line(f"{dialog.field}: ", dialog.text))
            return self._choose(dialog)
        write("")
        return None

    def _choose(self, dialog: Dialog) -> Answer | None:
        query, write = dialog.text, self._screen.write
        actions = {label: key for key, label in dialog.keys.items()}
        while True:
            found = dialog.matching(query)
            middle = next((n for n, it in enumerate(found) if it.value == dialog.selected), 0)
            start = max(min(middle - _LISTED // 2, len(found) - _LISTED), 0)
            for number, it in enumerate(found[start : start + _LISTED], start + 1):
                mark = "*" if it.current else " "
                write(f"{mark}{number:3} {'  ' * it.depth}{it.label}  {it.detail}".rstrip())
            write(_hints(dialog, len(found)))
            if not (said := self._line("? ").strip()):
                return None
            action = said.rstrip(string.digits)
            numbered = {str(number): it for number, it in enumerate(found, 1)}
            picked = numbered.get(said.removeprefix(action).lstrip("0"))
            if key := actions.get(action.strip()):
                return Answer(key=key, value=picked.value if picked else "", text=query)
            if picked and not action:
                return Answer(value=picked.value, text=query)
            is_reply = dialog.takes_reply and action
            # From a pipe, a later line could otherwise pass for an answer.
            if is_reply or not (dialog.field or sys.stdin.isatty()):
                self._unread = said
                return None
            query = said if dialog.field else query

    def _line(self, question: str, text: str = "", history: Sequence[str] = ()) -> str:
        if unread := self._unread:
            self._unread = ""
            put(f"{question}{inert(unread) * sys.stdin.isatty()}\n")
            return unread
        if readline := self._readline:
            readline.clear_history()
            for line in reversed(history):
                readline.add_history(inert(line))
            readline.set_startup_hook(lambda: readline.insert_text(inert(text)))
            return input(question)
        put(question)
        if not (data := sys.stdin.buffer.readline()):
            raise EOFError
        put("" if sys.stdin.isatty() else "\n")
        return data.decode("utf-8-sig", "replace").rstrip("\r\n")

    def _complete(self, text: str, number: int) -> str | None:
        if not number:
            start, options = self._portal.call(self._chat.complete, text)
            every = [text[:start] + it.value for it in options]
            # readline puts their common start in, so loose matches would take letters away.
            self._matches = [it for it in every if it.startswith(text)] or every[:1]
        return self._matches[number] if number < len(self._matches) else None
