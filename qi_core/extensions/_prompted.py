"""Telling facts once for each prompt."""

import weakref

from qi_core import Context, hookimpl


class Prompted:
    """For a plugin whose facts follow a prompt, and not each step.

    The model knows what it changes, and a message between its steps makes some providers drop
    its reasoning.
    """

    def __init__(self) -> None:
        self._prompts: weakref.WeakKeyDictionary[Context, str] = weakref.WeakKeyDictionary()

    @hookimpl
    def qi_attach(self, prompt: str, ctx: Context) -> None:
        self._prompts[ctx] = prompt

    def new_prompt(self, ctx: Context) -> str | None:
        """Return the run's latest prompt, the first time that this is asked."""
        return self._prompts.pop(ctx, None)
