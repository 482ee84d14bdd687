"""Drive the terminal interface as a person would: through Textual's pilot, or in a real tmux."""

import asyncio
import os
import shlex
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager

from textual import events

from qi_cli._tui.app import ChatApp
from qi_core.chat import Chat, ChatSettings
from qi_core.config import Config
from qi_core.testing import ScriptedModel
from support import need

TIMEOUT_SECONDS = 30


class Screen:
    """The application under Textual's pilot: what it shows, and ways to type into it."""

    def __init__(self, app, pilot, model):
        self.app = app
        self.pilot = pilot
        self.model = model

    @property
    def session(self):
        return self.app.chat.session

    @property
    def lines(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(line.text[:-1].rstrip() for line in self.lines)

    @property
    def draft(self):
        return self.app.editor.text

    def style_of(self, text):
        return next(
            segment.style for line in self.lines for segment in line if text in segment.text
        )

    async def until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.01)

    async def sees(self, *texts, no=()):
        """Wait until the screen shows all of `texts`, and none of `no`."""
        absent = [no] if isinstance(no, str) else no
        await self.until(
            lambda: (
                all(text in self.text for text in texts)
                and not any(text in self.text for text in absent)
            )
        )

    async def press(self, *keys):
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self._handled()

    async def type(self, text):
        await self.press(*text)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self._handled()

    async def send(self, text):
        await self.press(*text, "enter")

    async def ask(self, text):
        """Send a prompt or a command, and wait until the chat is idle."""
        await self.send(text)
        await self.idle()

    async def idle(self):
        await asyncio.wait_for(self.app.chat.idle(), TIMEOUT_SECONDS)

    async def _handled(self):
        """Wait until the application has handled the events posted so far."""
        done = asyncio.Event()
        self.app.call_later(done.set)
        await self.until(lambda: done.is_set() or not self.app.is_running)


@asynccontextmanager
async def screen(project, *script, size=(100, 40), open=None, first=(), ready=True, **options):
    """Start the application on a scripted model. `first` is sent before it has loaded."""
    options = {"cwd": project, "model": ScriptedModel(*script), "auto_title": False, **options}

    def connect(view, keys):
        chat = Chat(view, options=options, open_session=open, keys=keys)
        for text in first:
            chat.submit(text)
        return chat

    settings = Config(project, settings=options.get("settings")).read(ChatSettings)
    app = ChatApp(connect, settings, dark=settings.theme != "light")
    async with app.run_test(size=size) as pilot:
        shown = Screen(app, pilot, options["model"])
        if ready:
            await shown.sees(" · $")
            await shown.until(lambda: shown.session is not None)  # The footer is drawn earlier.
        yield shown
    assert app.failure is None


def opening(session):
    """Return an `open=` argument for `screen` that opens a stored session."""
    return lambda runtime: runtime.sessions.open(session.id)


class Terminal:
    """A tmux server with one shell. Calling the object runs a tmux command."""

    def __init__(self, socket):
        self._tmux = [need("tmux"), "-u", "-f", os.devnull, "-S", str(socket)]

    def __call__(self, *arguments, **options):
        return subprocess.check_output([*self._tmux, *arguments], text=True, **options)

    def text(self, *flags):
        return self("capture-pane", "-p", *flags)

    def says(self, variable):
        """Return the value of one of tmux's format variables."""
        return self("display", "-p", f"#{{{variable}}}").strip()

    def sees(self, *texts):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not all(text in self.text() for text in texts):
            assert time.monotonic() < deadline, self.text()
            time.sleep(0.03)

    def press(self, *keys):
        self("send-keys", *keys)

    def send(self, text):
        self("send-keys", "-l", "--", text)
        self.press("Enter")

    def start(self, *arguments, before=""):
        """Run `qi`, and then have the shell print its exit code and whether it restored stty."""
        command = shlex.join([sys.executable, "-m", "qi_cli", *map(str, arguments)])
        state = '$([ "$(stty -g)" = "$was" ] && echo restored)'
        self.send(f'was=$(stty -g); clear; {before} {command}; echo "code $? {state}"')

    @property
    def pid(self):
        return int(subprocess.check_output(["pgrep", "-P", self.says("pane_pid")]))


@contextmanager
def terminal(project, width=100, height=30):
    tmux = Terminal(project.parent / "tmux")
    size = ["-x", str(width), "-y", str(height)]
    env = {**os.environ, "LC_ALL": "C.UTF-8", "COLORTERM": "truecolor", "PS1": "$ "}
    env = {
        name: value for name, value in env.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")
    }
    # Given as two words, bash is run directly. The user of a service may have no login shell.
    tmux("new-session", "-d", *size, "-c", str(project), "bash", "--norc", env=env)
    try:
        yield tmux
    finally:
        tmux("kill-server")
