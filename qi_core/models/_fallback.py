"""`FallbackModel`, and the rule for which of its members gets each try of a request.

A runtime never calls `FallbackModel.stream`. It builds a request for each member that it tries,
because a request that is valid for one model need not be valid for another.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

import attrs

from qi_core._limits import Retry
from qi_core._messages import CALL_SIGNATURES, SIGNED_FIELDS, THINKING_FIELDS, Request
from qi_core._protocols import Model
from qi_core._util.text_and_json import Json, as_object, as_objects
from qi_core.errors import ConfigError, ModelError, RequestBlocked
from qi_core.models._assembler import Assembler, error_for_reason, is_failure
from qi_core.models._failures import retry_delay
from qi_core.models._options import with_limit
from qi_core.models._profile import Profile, full_name
from qi_core.models._routing import model_from_name

_MAX_DOUBLINGS = 3
_TRAITS = ("price", "max_tokens", "reasoning", "vision", "pdf", "host")
"""The optional attributes of a `Model`."""


class FallbackModel:
    """A `Model` that asks its next member when one has an outage.

    An outage is a failure that would be retried: a server error, an overload, a rate limit, a lost
    connection, a timeout or a broken stream. A `Runtime` builds each request for the member that
    gets it, and records and prices each reply as that member's. The `provider`, the `name` and the
    other attributes are those of the first member.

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
            vars(self).update({trait: getattr(first, trait, None) for trait in _TRAITS})
        self._members = [member for member in members if not isinstance(member, str)]
        """The members that are objects, which are all of them once `stream` has resolved names."""
        self._outages = [0] * len(members)
        """How many outages in a row each member has had."""
        self._cools_until = [-math.inf] * len(members)
        self._profiles: dict[int, Profile] = {}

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
        """Yield the chunks of the first member that answers. This is for use without a `Runtime`.

        Each member is asked at most once. Output cannot be taken back, so a failure in the middle
        of a reply is raised, and the next request starts with another member. Only the first member
        gets reasoning back, and so only its signatures are yielded.
        """
        if len(self._members) < len(self.models):
            self._members = await asyncio.to_thread(self._resolve_names)
        failover = Failover(self, Retry(max_retries=0))
        while True:
            assembler = Assembler(splits_tags=False)
            try:
                member_stream = self._stream_member(failover.position, request, assembler)
                async with aclosing(member_stream) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except ModelError as error:
                if assembler.has_output:
                    self._note_failure(failover.position, error)
                    raise
                failover.move_on(error, had_output=False)
            else:
                failover.succeed()
                return

    def _resolve_names(self) -> list[Model]:
        return [
            model_from_name(model) if isinstance(model, str) else model for model in self.models
        ]

    async def _stream_member(
        self, position: int, request: Request, assembler: Assembler
    ) -> AsyncGenerator[Mapping[str, Any], None]:
        """Yield one member's chunks, in a form that may be recorded as the first member's."""
        member = self._members[position]
        if position not in self._profiles:
            self._profiles[position] = await asyncio.to_thread(Profile.of, member)
        profile = self._profiles[position]
        if position:
            messages = [_unsigned(message, THINKING_FIELDS) for message in request.messages]
            request = attrs.evolve(request, messages=messages)
            if request.max_tokens:
                request = with_limit(request, profile.own_limit, profile.max_output)
        held_back: list[Mapping[str, Any]] = []  # until it is clear that this member answers
        async with aclosing(member.stream(request)) as chunks:
            async for chunk in chunks:
                assembler.add(chunk)
                held_back.append(_from_later_member(chunk, profile) if position else chunk)
                if assembler.has_output:
                    for ready in held_back:
                        yield ready
                    held_back.clear()
        if is_failure(assembler.finish_reason, has_calls=assembler.has_calls):
            raise error_for_reason(full_name(member), assembler.finish_reason)
        for ready in held_back:
            yield ready

    def _order(self) -> list[int]:
        """Return the members' positions, with those that are cooling down last."""
        now = time.monotonic()
        return sorted(range(len(self.models)), key=lambda at: self._cools_until[at] > now)

    def _note_failure(self, position: int, error: ModelError) -> None:
        now = time.monotonic()
        # Requests that were under way together have all met the same outage.
        if error.retryable and self._cools_until[position] <= now:
            seconds = self.cooldown * 2 ** min(self._outages[position], _MAX_DOUBLINGS)
            self._cools_until[position] = now + max(seconds, error.retry_after or 0)
            self._outages[position] += 1

    def _note_answer(self, position: int) -> None:
        self._outages[position] = 0
        self._cools_until[position] = -math.inf


class Failover:
    """Chooses the member for each try of one request. The members' names must be resolved.

    Every member is tried once with no wait. After that, each is retried as it would be alone.
    """

    def __init__(self, fallback: FallbackModel, retry: Retry) -> None:
        self._fallback = fallback
        self._retry = retry
        self._untried = fallback._order()
        self.position = self._untried.pop(0)
        """The position of the member to ask now."""
        self._failures = [0] * len(fallback.models)
        self._retry_at: dict[int, float] = {}
        self._causes: dict[int, str] = {}

    @property
    def member(self) -> Model:
        """The member to ask now."""
        return self._fallback._members[self.position]

    @property
    def failures(self) -> int:
        """How many tries have failed."""
        return sum(self._failures)

    def succeed(self) -> None:
        """Note that the member has answered."""
        self._fallback._note_answer(self.position)

    def move_on(self, error: ModelError, *, had_output: bool) -> float:
        """Choose the next member, and return the seconds to wait before asking it.

        If no member is left, this raises the error, with each member's cause in its message.
        """
        position, name, now = self.position, full_name(self.member), time.monotonic()
        self._failures[position] += 1
        self._causes[position] = str(error) if name in str(error) else f"{name}: {error}"
        self._fallback._note_failure(position, error)
        delay = retry_delay(self._retry, self._failures[position], error, had_output=had_output)
        if delay is not None:
            self._retry_at[position] = now + delay
        if not error.retryable:
            # Only a better member is still asked, which was passed over because it is cooling down.
            self._untried = [other for other in self._untried if other < position]
            self._retry_at.clear()
        if self._untried:
            self.position = self._untried.pop(0)
            return 0
        if self._retry_at:
            self.position = min(self._retry_at, key=self._retry_at.__getitem__)
            return max(self._retry_at.pop(self.position) - now, 0)
        if len(self._causes) > 1 and not isinstance(error, RequestBlocked):
            causes = (self._causes[at].rstrip(".") + "." for at in sorted(self._causes))
            error.args = (f"No model could answer. {' '.join(causes)}",)
        raise error


def members_of(model: Model) -> Sequence[Model]:
    """Return the members of a `FallbackModel` whose names are resolved, or else the model alone."""
    return model._members if isinstance(model, FallbackModel) else (model,)


def preferred_member(model: FallbackModel) -> Model:
    """Return the member that would be asked first now."""
    return model._members[model._order()[0]]


def _unsigned(message: Mapping[str, Any], other_fields: Sequence[str] = ()) -> Json:
    """Return a message or a delta without its signed parts, and without some other fields."""
    left_out = (*SIGNED_FIELDS, *other_fields)
    plain = {field: value for field, value in message.items() if field not in left_out}
    if calls := as_objects(plain.get("tool_calls")):
        plain["tool_calls"] = [
            {key: value for key, value in call.items() if key not in CALL_SIGNATURES}
            for call in calls
        ]
    return plain


def _from_later_member(chunk: Mapping[str, Any], profile: Profile) -> Json:
    """Return a chunk with no signatures, and with the cost at the member's own price."""
    choices = [
        {**choice, "delta": _unsigned(as_object(choice.get("delta")))}
        for choice in as_objects(chunk.get("choices"))
    ]
    plain = {**chunk, "choices": choices}
    if usage := as_object(chunk.get("usage")):
        counter = Assembler(splits_tags=False)
        counter.add({"usage": usage})
        reply = counter.reply()
        profile.record_cost(reply)
        if reply.cost is None and "cost" in reply.notes:
            plain["usage"] = {**usage, "cost": reply.notes["cost"]}
    return plain
