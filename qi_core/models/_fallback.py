"""`FallbackModel`, and its memory of which members have had an outage.

A runtime builds a request for each member that it tries, because a request that is valid for one
model need not be valid for another. `_runtime/sender.py` chooses the member for each try.
"""

import math
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self

from qi_core._messages import Request
from qi_core._protocols import Model
from qi_core.errors import ConfigError
from qi_core.models._profile import TRAITS, full_name

_MAX_DOUBLINGS = 3


class FallbackModel:
    """A `Model` that asks its next member when one has an outage.

    An outage is a failure that would be retried: a server error, an overload, a rate limit, a lost
    connection, a timeout or a broken stream. A `Runtime` builds each request for the member that
    gets it, and records and prices each reply as that member's. The `provider`, the `name` and the
    other attributes are those of the first member. It cannot be wrapped, but its members can.

    Args:
        models: The members in order of preference, each a `Model` or a `provider/name`. A runtime
            resolves the names as it does any others.
        cooldown: The seconds for which a member is asked last after an outage, unless its provider
            asks for longer. The time doubles with each outage in a row, up to eight times as long.
    """

    def __init__(self, *models: Model | str, cooldown: float = 120) -> None:
        members: list[Model | str] = []
        for model in models:
            if isinstance(model, FallbackModel):
                members += model.models
            elif model.strip() if isinstance(model, str) else hasattr(model, "stream"):
                members.append(model)
            else:
                raise ConfigError(
                    f"FallbackModel cannot use this {type(model).__name__}. Give each Model or "
                    "provider/name as an argument of its own."
                )
        if not members:
            raise ConfigError("FallbackModel has no models. Give them in order of preference.")
        is_number = isinstance(cooldown, int | float) and not isinstance(cooldown, bool)
        if not (is_number and cooldown >= 0):
            raise ConfigError(f"The cooldown is {cooldown!r:.60}. Give seconds, 0 or more.")
        self.models: Sequence[Model | str] = tuple(members)
        """The members as they were given. A `FallbackModel` among them is replaced by its own."""
        self.cooldown = cooldown
        first = members[0]
        if isinstance(first, str):
            self.provider, _, self.name = first.partition("/")
            self.context_window: int | None = None
        else:
            self.provider, self.name = first.provider, first.name
            self.context_window = first.context_window
            vars(self).update({trait: getattr(first, trait, None) for trait in TRAITS})
        self._members = [member for member in members if not isinstance(member, str)]
        """The members that are objects. A runtime makes a copy in which all of them are."""
        self._cooldowns = Cooldowns(len(members), cooldown)

    def __repr__(self) -> str:
        names = (model if isinstance(model, str) else full_name(model) for model in self.models)
        return f"<FallbackModel {', '.join(names)}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the members."""
        for member in self._members:
            if aclose := getattr(member, "aclose", None):
                await aclose()

    @property
    def secrets(self) -> list[str]:
        """The keys of all the members."""
        return [key for member in self._members for key in getattr(member, "secrets", ())]

    async def stream(self, request: Request) -> AsyncGenerator[Mapping[str, Any], None]:
        """Raise `ConfigError`, since only a `Runtime` can record and price the right member."""
        raise ConfigError(
            "A FallbackModel cannot be wrapped or asked directly, because its replies would be "
            "recorded and priced as the first member's. Wrap each member instead, and give the "
            "FallbackModel itself to the Runtime."
        )
        yield {}  # makes this a generator, as the protocol requires


class Cooldowns:
    """Which members of a `FallbackModel` have lately had an outage, by their positions."""

    def __init__(self, count: int, seconds: float) -> None:
        self._seconds = seconds
        self._outages = [0] * count
        """How many outages in a row each member has had."""
        self._ends_at = [-math.inf] * count

    def is_cooling(self, position: int) -> bool:
        return self._ends_at[position] > time.monotonic()

    def note_outage(self, position: int, retry_after: float | None) -> None:
        # Requests that were under way together have all met the same outage.
        if not self.is_cooling(position):
            seconds = self._seconds * 2 ** min(self._outages[position], _MAX_DOUBLINGS)
            self._ends_at[position] = time.monotonic() + max(seconds, retry_after or 0)
            self._outages[position] += 1

    def note_answer(self, position: int) -> None:
        self._outages[position] = 0
        self._ends_at[position] = -math.inf


def members_of(model: Model) -> Sequence[Model]:
    """Return the members of a `FallbackModel` whose names are resolved, or else the model alone."""
    return model._members if isinstance(model, FallbackModel) else (model,)


def cooldowns_of(model: FallbackModel) -> Cooldowns:
    """Return the cooldowns that all requests to this model share."""
    return model._cooldowns
