"""The full interface, drawn with Textual."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Mapping

from qi_cli._tui.app import Qi
from qi_cli._tui.terminal import background, output
from qi_core.chat import Chat, ChatSettings, View


def run(
    connect: Callable[[View, Mapping[str, str]], Chat], settings: ChatSettings, began: float
) -> int:
    """Return the exit code, or raise what kept the chat from starting or has broken the screen."""
    if not os.environ.get("NO_COLOR"):
        os.environ.pop("NO_COLOR", None)  # or Textual would count an empty one
    theme, typed = background() if settings.theme == "auto" else (settings.theme, "")
    inline = settings.tui_mode == "regular"
    app = Qi(connect, settings, dark=theme == "dark", inline=inline, typed=typed)
    if settings.startup_trace:
        app.call_after_refresh(
            lambda: app.say(f"[start-up] editor: {(time.monotonic() - began) * 1000:.0f} ms")
        )
    sys.__stderr__ = output()  # type: ignore[misc]  # which is where Textual draws
    asyncio.run(app.run_async(inline=inline, mouse=not inline))
    if app.failure:
        raise app.failure
    return app.return_code or 0
