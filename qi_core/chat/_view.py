"""What a front end is given to draw. Its text has no character that a terminal would obey.

That does not hold for what is not to be shown as it is: a `Prompt`, a value, or text to copy.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

import attrs

from qi_core._messages import Prompt
from qi_core._session.transcript import Block, line, plain
from qi_core.chat._matching import search


@attrs.frozen
class Option:
    """One line of a dialog, or one completion."""

    label: str = attrs.field(converter=line)
    value: str = ""
    """What to answer with, or the text of a completion. It is not for showing."""
    detail: str = attrs.field(default="", converter=line, kw_only=True)
    """To show after the label, and less brightly."""
    depth: int = attrs.field(default=0, kw_only=True)
    """How many levels to indent it, in a tree."""
    current: bool = attrs.field(default=False, kw_only=True)
    """Whether to mark it as the one in use, or as ticked."""
    gone: bool = attrs.field(default=False, kw_only=True)
    """Whether to strike it out."""


@attrs.frozen(kw_only=True)
class Dialog:
    """A question: some things to read, and options to choose from or a line to write."""

    title: str = attrs.field(converter=plain)
    body: Sequence[Block] = ()
    """What to read before answering, such as the call that is to be approved."""
    options: Sequence[Option] = ()
    selected: str | None = None
    """The value of the option to start on; by default, the first."""
    field: str = ""
    """If there is a line to type in, what it is for. With options, it searches them."""
    text: str = attrs.field(default="", converter=plain)
    """What that line starts with."""
    ranked: bool = False
    """Whether a search puts the best match first."""
    keys: Mapping[str, str] = attrs.Factory(dict)
    """Further answers, each with a word or two on what it does. Their names, such as "ctrl+r", are
    the keys that `qi` has for them; another front end may offer them as it likes."""
    grants: bool = False
    """Whether an answer lets something run. Then take no key that was meant for anything else."""
    takes_reply: bool = False
    """Whether the user may answer in words: then back out, and submit those as a prompt."""
    escape: str = "cancel"
    """A word or two on what backing out does."""
    refresh: Callable[[], Awaitable["Dialog"]] | None = None
    """For one that follows work in progress: call it now and then, and show what it returns."""

    def matching(self, query: str) -> Sequence[Option]:
        """Return the options whose label and detail fit a search. A blank one fits all.

        It takes loosely spelt words, a "phrase" in quotes, or `re:` and a regular expression.
        """
        if not query.strip():
            return self.options
        found = search(query, [f"{it.label} {it.detail}" for it in self.options], self.ranked)
        return [self.options[number] for number in found]


@attrs.frozen(kw_only=True)
class Answer:
    """What the user did with a `Dialog`."""

    key: str = "enter"
    """How they answered: "enter", or one of the dialog's `keys`."""
    value: str = ""
    """The `value` of the highlighted option. If there are options, "enter" needs one."""
    text: str = ""
    """What they typed in the dialog's `field`."""


@attrs.frozen(kw_only=True)
class Status:
    """How things stand, for a footer. The model, level and mode are those of the next request."""

    folder: str = ""
    """The name of the folder in which tools act."""
    session: str = ""
    """The session's title, or the start of its first prompt."""
    model: str = ""
    thinking: str = ""
    """Empty for a model that takes no level."""
    mode: str = ""
    """Either "normal" or "plan". Empty until the chat has started."""
    tokens: int = 0
    """The size of the next request, without its prompt."""
    window: int | None = None
    """The model's context window in tokens, if that is known."""
    cost: float | None = None
    """What the session's current branch has cost in US dollars, if that is known."""
    activity: str = ""
    """What is being done or waited for. Empty while nothing is."""
    asking: bool = False
    """Whether the work that has put a dialog is still going on, so that another may follow."""
    queued: Sequence[str] = ()
    """A line for each thing that the user has sent, and that still waits."""
    tasks: Sequence[tuple[str, str]] = ()
    """The model's tasks: a line for each, and "pending", "in_progress" or "completed"."""
    subagents: int = 0
    """How many subagents are running."""
    pending: int = 0
    """How many calls wait for a decision."""
    details: str = ""
    """One more line, after `/status on`."""


class View(Protocol):
    """What a front end implements for a `Chat`.

    Its methods are called on the chat's event loop, so they must not block.
    """

    def reset(self, blocks: Sequence[Block]) -> None:
        """Start the transcript anew, with the end of a session or branch.

        `Chat.earlier` has what comes before these blocks.
        """

    def show(self, block: Block) -> None:
        """Add a block to the transcript, or put it in the place of the one with its key."""

    def report(self, status: Status) -> None:
        """Show how things stand now."""

    async def ask(self, dialog: Dialog) -> Answer | None:
        """Put a question, and return None if the user backs out. There is one at a time."""

    def edit(self, prompt: Prompt) -> None:
        """Give the user something back to edit. `join_prompts` keeps what they have typed too."""

    def copy(self, text: str) -> None:
        """Put text on the clipboard."""
