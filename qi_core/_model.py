"""The contract between the loop and a language model."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Protocol

from qi_core._messages import Request


class Model(Protocol):
    """Carries one request to a provider. Retries, deadlines and assembly happen above it.

    It may also have `price`, a `Price`; `max_tokens`, the output limit of all its requests;
    `reasoning`, whether it thinks; `vision`, whether it takes images; and `host`, its server's
    host and port. What it does not say is looked up by its name.

    It may have `secrets`, a list of the keys that it sends, which are then masked in tool results
    and recordings. A model that wraps another should pass these members on.
    """

    @property
    def provider(self) -> str:
        """Who serves the model. A session records the model as `provider/name`."""

    @property
    def name(self) -> str:
        """The model's id at that provider."""

    @property
    def context_window(self) -> int | None:
        """How many tokens a request may hold, if that was given."""

    def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Send the request once, and yield chunks in the shape of OpenAI's chat API.

        A whole reply includes a `finish_reason`. Yield `usage` only if the provider counted it.
        Raise `ModelError` on failure, with no key in the message.
        """


def full_name(model: Model) -> str:
    """The name under which a session records the model."""
    return f"{model.provider}/{model.name}"
