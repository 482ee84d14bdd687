"""Which model and thinking level a turn uses."""

import asyncio
import hashlib
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

import attrs

from qi_core._messages import Request, ThinkingLevel, check_thinking
from qi_core._protocols import Model
from qi_core._session import entry_format
from qi_core._session.session import Session
from qi_core._util.aio import describe
from qi_core._util.json import Json, as_text
from qi_core.errors import ConfigError, HookError, QiError
from qi_core.models import AnthropicMessages, Gemini, LiteLLM
from qi_core.models._catalog import ModelName
from qi_core.models._profile import Profile, full_name
from qi_core.models._transport import Transport, list_models

_LIST_SECONDS = 5
_BY_NAME, _AS_OBJECT = "name", "object"


class NoModel:
    """Stands in where a request is only described, and so needs no key."""

    provider = name = "none"
    context_window = None

    def __init__(self, error: ConfigError) -> None:
        self.error = error

    def stream(self, request: Request) -> NoReturn:
        raise self.error


class ModelChooser:
    """Chooses among the call's model, the session's and the default. Owns those that it makes."""

    def __init__(
        self,
        default: Model | str | None,
        resolve: Callable[[str], Model],
        *,
        restore: bool,
        thinking: ThinkingLevel | None,
        model_thinking: Mapping[str, ThinkingLevel],
    ) -> None:
        self._default = default
        self._resolve = resolve
        # An object may carry a tenant's key or a test's script, so no name takes its place.
        self.replaceable = default is None or isinstance(default, str)
        self._restore = restore and self.replaceable
        self.tells_of_change = self.replaceable
        """Whether it is news that the default takes the place of a session's model."""
        self.keeps_given_name = restore
        """Whether a model that a run was given by name binds the session's later runs."""
        self.falls_back = False
        """Whether the default may also take the place of a model that a run was given."""
        self._switched: weakref.WeakSet[Session] = weakref.WeakSet()
        self._thinking = check_thinking(thinking)
        self._levels = {name: check_thinking(level) for name, level in model_thinking.items()}
        self._made: dict[str, Model] = {}
        self._making = asyncio.Lock()
        self._profiles: dict[tuple[object, ...], Profile] = {}
        self._listed: set[tuple[object, ...]] = set()
        """The models whose servers have been asked for their windows."""
        self._announced: set[tuple[object, ...]] = set()

    async def choose(
        self, given: Model | str | None, session: Session | None
    ) -> tuple[Model, str | None]:
        """Return the model, and a notice if the session's own could not be used."""
        recorded = session and (self._restore or session in self._switched) and session.model
        if session and given is None and self.is_bound(session):
            return await self._given_before(session), None
        notice, was_object = None, given is None and session and _ran_on_object(session)
        if given is None and recorded and not (was_object and self._default):
            try:
                return await self._make(recorded), None
            except ConfigError as error:
                if not self._default or self._default == recorded:
                    raise
                notice = f"Going on with {self._default}, in place of the session's model. {error}"
        model = self._default if given is None else given
        if model is None:
            raise ConfigError(
                "No model is set. Give one, such as model='anthropic/claude-sonnet-5-6', and set "
                "its key (ANTHROPIC_API_KEY)."
            )
        made = await self._make(model) if isinstance(model, str) else model
        was = session.model if session and given is None and self.tells_of_change else None
        if was and was_object:
            notice = f"Going on with {full_name(made)}, in place of another program's model, {was}."
        elif was and not notice and was != full_name(made):
            notice = f"Going on with {full_name(made)}, in place of the session's model, {was}."
        return made, notice

    def is_bound(self, session: Session) -> bool:
        """Whether a run chose the session's model, so that only the host may choose another."""
        given = session._log.totals.settings.model_given
        return not self.falls_back and (self.keeps_given_name if given == _BY_NAME else bool(given))

    def is_bound_to_object(self, session: Session) -> bool:
        """Whether that model was an object, which no name may replace, even for a part."""
        return self.is_bound(session) and _ran_on_object(session)

    def name_to_resume_on(self, session: Session) -> str | None:
        """Return the name that a turn was given, if the session's later turns do not keep it."""
        is_named = session._log.totals.settings.model_given == _BY_NAME
        return (
            session.model if is_named and not (self.keeps_given_name or self.falls_back) else None
        )

    def describe_given(self, given: Model | str | None, session: Session) -> str | None:
        """Return what a session records of how a run got its model. None stands for the default.

        An object's name does not say where it sends a conversation, so its host is recorded
        too, as a digest. If even that equals the default's, no later default counts as the object.
        """
        if given is None:
            return session._log.totals.settings.model_given if self.is_bound(session) else None
        if isinstance(given, str):
            return _BY_NAME
        identity = _identity(given)
        return (
            identity
            if given is self._default or identity != _identity(self._default)
            else _AS_OBJECT
        )

    async def _given_before(self, session: Session) -> Model:
        """Return the model that an earlier run was given, or raise ConfigError."""
        name, given = as_text(session.model), session._log.totals.settings.model_given
        default, cause = self._default, ""
        if default is not None and not isinstance(default, str):
            if given == _identity(default) or (given == _BY_NAME and name == full_name(default)):
                return default
        elif given == _BY_NAME and (self._restore or name == default):
            try:
                return await self._make(name)
            except ConfigError as error:
                cause = f" {error}"
        raise ConfigError(
            f"Session {session.id} was last run with model={name}, and its conversation goes to "
            f"no other model unless you say so. Pass model= again. Every decision is kept.{cause}"
        )

    async def switch(self, name: str) -> Model:
        """Return the model that a user asks a session to go on with."""
        if not self.replaceable:
            raise ConfigError("This program has fixed the model, so a session cannot change it.")
        if len(name.split()) != 1:
            raise ConfigError(f"{name!r:.60} is not the name of a model. Write provider/name.")
        return (await self.choose(None if name == "default" else name, None))[0]

    def switched(self, session: Session) -> None:
        """Follow this session's model from now on, even if those of others are not restored."""
        self._switched.add(session)

    def thinking(
        self, given: ThinkingLevel | None, session: Session, model: Model
    ) -> ThinkingLevel | None:
        """A level that was only a default gives way to the next model's. A chosen one stays."""
        now = session._log.totals.settings
        if given or (now.thinking and (now.thinking_chosen or now.model == full_name(model))):
            return given or now.thinking
        usual = self._levels.get(full_name(model)) or self._levels.get(model.name)
        return usual or self._thinking or now.thinking

    async def profile(self, model: Model) -> Profile:
        if (key := _profile_key(model)) not in self._profiles:
            self._profiles[key] = await asyncio.to_thread(Profile.of, model)
        return self._profiles[key]

    async def introduce(self, model: Model, session: Session) -> str | None:
        """Before a turn, learn what the tables lack. Returns a notice of the rest, only once."""
        key = _profile_key(model)
        if key in self._announced or not isinstance(model, Transport | LiteLLM):
            return None
        profile = await self.profile(model)
        if not profile.window and key not in self._listed:
            if window := await _listed_window(model):
                profile = self._profiles[key] = attrs.evolve(profile, window=window)
            self._listed.add(key)
        is_new = session.model != full_name(model)
        notice = profile.notice_of_unknowns(model, is_new=is_new)
        if key in self._announced:  # by another turn, meanwhile
            return None
        if notice or is_new:
            self._announced.add(key)
        return notice

    async def _make(self, name: str) -> Model:
        if name not in self._made:
            async with self._making:
                if name not in self._made:
                    self._made[name] = await asyncio.to_thread(self._resolve, name)
        return self._made[name]

    async def aclose(self) -> None:
        while self._made:
            _, model = self._made.popitem()
            if aclose := getattr(model, "aclose", None):
                await aclose()


def _ran_on_object(session: Session) -> bool:
    """Whether the session's model was an object, which its name cannot bring back."""
    return session._log.totals.settings.model_given not in (None, _BY_NAME)


def _identity(model: Model | str | None) -> str | None:
    """Tell model objects apart by their class, name and host."""
    if model is None or isinstance(model, str):
        return None
    parts = [type(model).__name__, full_name(model), str(getattr(model, "host", ""))]
    return f"{_AS_OBJECT} {hashlib.sha256(as_text(parts).encode()).hexdigest()[:16]}"


def _profile_key(model: Model) -> tuple[object, ...]:
    traits = ("max_tokens", "price", "reasoning", "vision", "host")
    return full_name(model), model.context_window, *(getattr(model, name, None) for name in traits)


async def _listed_window(model: Model) -> int | None:
    """Ask for a window that the tables lack, if the server is one that is known to list them."""
    name = ModelName.of(model.name)
    is_theirs = name.brand == "gemini" or (name.brand == "claude" and name.version)
    lists_it = is_theirs and isinstance(model, AnthropicMessages | Gemini)
    if isinstance(model, Transport) and (lists_it or model.provider == "llamacpp"):
        with suppress(Exception):  # a relay may have no list, and the turn reports any other fault
            async with asyncio.timeout(_LIST_SECONDS):
                return (await list_models(model)).get(model.name)
    return None


def with_providers(
    providers: Mapping[str, Callable[[str], Model]], otherwise: Callable[[str], Model]
) -> Callable[[str], Model]:
    """Return what makes a model of a name, asking the plugins' providers first."""

    def resolve(name: str) -> Model:
        provider, _, id = name.partition("/")
        if not (id and provider in providers):
            return otherwise(name)
        try:
            model = providers[provider](id)
        except QiError:
            raise
        except Exception as error:
            raise HookError(f"The plugin for {name} failed: {describe(error)}") from error
        if not hasattr(model, "stream"):
            raise HookError(f"The plugin for {name} must return a Model.")
        return model

    return resolve


def changes(
    session: Session,
    model: Model | None,
    thinking: ThinkingLevel | None,
    *,
    chosen: bool,
    model_given: str | None = None,
) -> list[Json]:
    """Return the entries that record a model and a level, if the session has others."""
    now, drafts = session._log.totals.settings, []
    if model and (now.model, now.model_given) != (full_name(model), model_given):
        drafts.append(entry_format.model_change(full_name(model), model_given))
    if thinking and (now.thinking != thinking or (chosen and not now.thinking_chosen)):
        drafts.append(entry_format.thinking_level_change(thinking, chosen=chosen))
    return drafts
