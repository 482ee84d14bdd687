"""Which model a turn uses."""

import asyncio
from collections.abc import Callable

from qi_core._model import Model
from qi_core.errors import ConfigError


class ModelChooser:
    """Chooses among the call's model, the session's and the default. Owns those that it makes."""

    def __init__(
        self, default: Model | str | None, resolve: Callable[[str], Model], restore: bool
    ) -> None:
        self._default = default
        self._resolve = resolve
        # An object may carry a tenant's key or a test's script, so no name takes its place.
        self._restore = restore and (default is None or isinstance(default, str))
        self._made: dict[str, Model] = {}
        self._making = asyncio.Lock()

    async def choose(
        self, given: Model | str | None, recorded: str | None
    ) -> tuple[Model, str | None]:
        """Return the model, and a notice if the session's own could not be used."""
        notice = None
        if given is None and recorded and self._restore:
            try:
                return await self._make(recorded), None
            except ConfigError as error:
                if not self._default or self._default == recorded:
                    raise
                notice = f"Going on with {self._default}, in place of the session's model. {error}"
        model = self._default if given is None else given
        if model is None:
            raise ConfigError(
                "No model is set. Give one, such as model='anthropic/claude-sonnet-4-5', and set "
                "its key (ANTHROPIC_API_KEY)."
            )
        return await self._make(model) if isinstance(model, str) else model, notice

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
