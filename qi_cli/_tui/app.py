"""The application: a chat's `View`, and what each key does."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence

from textual import events
from textual.app import ComposeResult

from qi_cli import __version__
from qi_cli._crash import report_bug
from qi_cli._tui import colours, footer
from qi_cli._tui.editor import Editor
from qi_cli._tui.keys import HELP, Keys
from qi_cli._tui.options import Options
from qi_cli._tui.painter import Painter
from qi_cli._tui.panel import Panel
from qi_cli._tui.sharing import SharingApp
from qi_cli._tui.transcript import Transcript
from qi_core import Prompt
from qi_core.chat import Answer, Block, Chat, ChatSettings, Dialog, Status, View, join_prompts

_BANNER = (
    f"qi {__version__} · / commands · @ files · ! shell\n"
    "esc interrupts · ctrl+o expands · alt+p plans · /hotkeys"
)
_TYPING_SECONDS = 0.7
_LINGER_SECONDS = 1.5


class Qi(SharingApp):
    """`typed` is what the editor starts with."""

    CSS = """
    Screen { overflow: hidden; }
    Screen:inline { border: none; }
    Transcript { height: 1fr; min-height: 0; overflow: hidden auto; scrollbar-size-vertical: 1;
                 scrollbar-gutter: stable; background: $background; }
    Screen:inline > Transcript { height: auto; max-height: 50vh; }
    Lines, Options { height: auto; padding: 0 1; }
    #progress { margin-top: 1; }
    Editor, Editor:focus { height: auto; max-height: 12; background: $background; border: none;
                           scrollbar-size-vertical: 1; }
    #editor { border-top: solid $line; border-bottom: solid $line; }
    #editor.plan { border-top: solid $warning; border-bottom: solid $warning; }
    #field { max-height: 5; }
    Panel { display: none; border-top: solid $primary; border-bottom: solid $primary; }
    Screen:inline.asking > Transcript { display: none; }
    Panel Transcript { height: auto; margin: 1 0; }
    """

    def __init__(
        self,
        connect: Callable[[View, Mapping[str, str]], Chat],
        settings: ChatSettings,
        *,
        dark: bool = True,
        inline: bool = False,
        typed: str = "",
    ) -> None:
        painted = not (inline or "NO_COLOR" in os.environ)
        super().__init__(ansi_color=not painted)
        self.register_theme(colours.theme(dark, painted=painted))
        self.theme = "qi"
        self.settings, self.status, self.painter = settings, Status(), Painter(settings, dark)
        self.transcript = Transcript(
            self.painter,
            earlier=None if inline else lambda: self.chat.earlier(),
            hand_over=self.print_above if inline else None,
        )
        self.editor = Editor(id="editor", placeholder="Ask for something, or type /")
        most = settings.autocomplete_max_visible
        self.completions = Options(self.painter, id="completions", most=most)
        self.panel = Panel(self.painter, self.editor)
        self._progress = footer.Lines(self.painter, id="progress")
        self._foot = footer.Lines(self.painter)
        self._connect, self._typed, self._hint = connect, typed, ""
        self._busy_since = self._answered_at = 0.0
        self._early: list[Block] | None = []
        """What is shown before the first session, and stays above it."""
        self._one_dialog = asyncio.Lock()
        self._serving: asyncio.Task[None] | None = None

    def compose(self) -> ComposeResult:
        yield from (self.transcript, self._progress, self.editor, self.completions)
        yield from (self.panel, self._foot)

    def on_mount(self) -> None:
        self.editor.styles.padding = (0, min(self.settings.editor_padding_x, self.size.width // 4))
        self.editor.focus().paste(self._typed)
        self.completions.offer(())
        self._spinner = self.set_interval(1 / 8, self._draw_status, pause=True)
        self._draw_status()
        if not self.settings.quiet_startup:
            self.say(_BANNER)
        self.chat = self._connect(self, HELP)
        self._keys = Keys(self)
        self.call_after_refresh(self._serve)  # so that loading does not hold the editor up

    def _serve(self) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self.failure = self.failure or task.exception()
                self.exit()

        self._serving = asyncio.create_task(self.chat.run())
        self._serving.add_done_callback(ended)

    async def on_unmount(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        if self.is_inline:
            self.transcript.hand_over_finished()

    async def on_event(self, event: events.Event) -> None:
        """Keys and pastes are taken here, in order, whichever widget has the focus."""
        if not isinstance(event, events.Key | events.Paste):
            return await super().on_event(event)
        self.app_focus = True
        await self.panel.settled()
        try:
            if isinstance(event, events.Key):
                await (self.panel.press if self.panel.display else self._keys.press)(event)
            elif self.panel.display:
                self.panel.paste(event.text)
            else:
                await self._keys.paste(event.text)
        except Exception as error:  # a key that fails must not take the draft and the turn with it
            self.show(Block(kind="error", title=f"That key failed, with {type(error).__name__}."))
            report_bug(error)
        return None

    def on_text_selected(self) -> None:
        if text := self.screen.get_selected_text():
            self.copy(text)
            self.hint("Copied")

    def say(self, text: str) -> None:
        self.show(Block(kind="note", title=text))

    def hint(self, text: str) -> None:
        """Show a few words in the footer, for a moment."""
        self._hint = text
        self._draw_status()
        if text:
            self.set_timer(2, lambda: self.hint("") if self._hint == text else None)

    def reset(self, blocks: Sequence[Block]) -> None:
        if self._early is None and self.is_inline:
            blocks = [Block(kind="note", title="─" * 20), *blocks]
        if self._early is None or (blocks and not self.is_inline):
            self.transcript.reset([*blocks, *(self._early or ())])
        else:
            for block in blocks:
                self.transcript.show(block)
        self._early = None

    def show(self, block: Block) -> None:
        if self._early is not None and block.title != _BANNER:
            self._early.append(block)
        self.transcript.show(block)

    def report(self, status: Status) -> None:
        if status.activity and not self.status.activity:
            self._busy_since = time.monotonic()
        self.status = status
        if self.is_running:
            (self._spinner.resume if status.activity else self._spinner.pause)()
            self._leave_panel()
            self._draw_status()

    def _draw_status(self) -> None:
        status = self.status
        self.editor.set_class(status.mode == "plan", "plan")
        # A dialog needs the room.
        self._progress.draw(
            *() if self.panel.display else footer.progress(status, self._busy_since)
        )
        self._foot.draw(*footer.footer(status, self._hint))

    async def ask(self, dialog: Dialog) -> Answer | None:
        async with self._one_dialog:
            # Or the end of a sentence would go into the dialog.
            while self.editor.text and time.monotonic() - self._keys.typed_at < _TYPING_SECONDS:
                await asyncio.sleep(0.05)
            self._use_panel(True)
            self.set_focus(self.panel.field if dialog.field else None)
            try:
                return await self.panel.ask(dialog)
            finally:
                self._answered_at = time.monotonic()
                if self.is_running:
                    for delay in (0, _LINGER_SECONDS + 0.01):
                        asyncio.get_running_loop().call_later(delay, self._leave_panel)

    def _leave_panel(self) -> None:
        """It stays while another question may follow, so that no key for that goes astray."""
        is_over = not self.status.asking or time.monotonic() >= self._answered_at + _LINGER_SECONDS
        if is_over and self.is_running and self.panel.display and not self._one_dialog.locked():
            self._use_panel(False)
            self.set_focus(self.editor)

    def _use_panel(self, on: bool) -> None:
        self.panel.display, self.editor.display = on, not on
        self.screen.set_class(on, "asking")
        self.completions.offer(())
        self._draw_status()

    def edit(self, prompt: Prompt) -> None:
        if self.is_running:
            self.editor.fill(join_prompts(prompt, self.editor.prompt))

    def copy(self, text: str) -> None:
        self.copy_to_clipboard(text)
