"""Reads the two public tables of models: litellm's, and that of genai-prices.

litellm's table is the only one that says how a model thinks and whether it takes images, and it
is a JSON file that can be searched without importing litellm. genai-prices has more of the newest
models and of OpenRouter's, but importing it takes ten times as long, so it is asked second.
"""

import functools
import importlib.util
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

from qi_core._messages import Price
from qi_core._util.json import Json, as_objects, dumps, loads
from qi_core.errors import ConfigError

PriceTiers: TypeAlias = tuple[tuple[float, Price], ...]
"""Prices, each with the size of prompt above which it holds, the largest last."""

_MODELS = "model_prices_and_context_window_backup.json"
_ROW_BYTES = 50_000
_ROW_START = re.compile(rb"\s*:\s*(?=\{)")
_LITELLM_RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}


def _litellm_file(name: str) -> bytes:
    spec = importlib.util.find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ConfigError("litellm is not installed. Install qi_core again, with its dependencies.")
    return Path(spec.origin).with_name(name).read_bytes()


@functools.cache
def litellm_providers() -> frozenset[str]:
    """Return the providers that litellm can reach."""
    return frozenset(loads(_litellm_file("provider_endpoints_support_backup.json"))["providers"])


class LiteLLMTable:
    """Searches litellm's table as text. Parsing all 5 MB would take more memory than a turn."""

    def __init__(self) -> None:
        self._data = _litellm_file(_MODELS)

    def row(self, key: str) -> Json:
        """Return the row with this key, or an empty one."""
        quoted, end = dumps(key), 0
        while (start := self._data.find(quoted, end)) >= 0:
            if row := self._row_at(end := start + len(quoted)):
                return self.row(row["alias_of"]) if "alias_of" in row else row
        return {}

    def names(self, start: str) -> dict[str, str]:
        """Return the key of each model whose name starts so, with its name in lower case.

        A name is the part of a key after the last slash.
        """
        found = {}
        pattern = re.escape(start.lower().encode()) + rb'[^"/]*"(?=\s*:\s*\{)'
        for match in re.finditer(pattern, self._lower_case):
            if self._data[match.start() - 1] in b'"/':
                key = self._data[self._data.rfind(b'"', 0, match.start()) + 1 : match.end() - 1]
                found[key.decode()] = match[0][:-1].decode()
        return found

    def chat_models(self) -> Iterator[tuple[str, str, Json]]:
        """Yield the provider, name and row of each model that can call tools."""
        for key, row in loads(self._data).items():
            if calls_tools(row) and (provider := row.get("litellm_provider")):
                yield provider, key.removeprefix(f"{provider}/"), row

    @functools.cached_property
    def _lower_case(self) -> bytes:
        return self._data.lower()

    def _row_at(self, place: int) -> Json:
        if not (start := _ROW_START.match(self._data, place)):
            return {}
        text = self._data[start.end() : start.end() + _ROW_BYTES].decode(errors="replace")
        row: Json = json.JSONDecoder().raw_decode(text)[0]
        return row


def calls_tools(row: Json) -> bool:
    return row.get("mode") in ("chat", "responses") and bool(row.get("supports_function_calling"))


def prices_in(row: Json) -> PriceTiers:
    """Read a row's prices. litellm has two ways to say that a long prompt costs more."""
    tiers = {0: row}
    for key in row:
        if found := re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key):
            fields = _LITELLM_RATES.values()
            tiers[int(found[2]) * 1000] = {
                field: row.get(field + found[1], row.get(field)) for field in fields
            }
    for tier in as_objects(row.get("tiered_pricing")):
        if "range" in tier:
            tiers[tier["range"][0]] = tier
    rates = {
        above: {
            name: tier[field] * 1e6
            for name, field in _LITELLM_RATES.items()
            if tier.get(field) is not None
        }
        for above, tier in tiers.items()
    }
    return _as_tiers(rates)


def from_genai_prices(provider: str, name: str) -> tuple[int | None, PriceTiers]:
    """Return a model's window and prices, as far as genai-prices has them."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(name, None, provider, None)
    except LookupError:
        return None, ()
    today = model.get_prices(datetime.now(UTC))
    listed: dict[str, Any] = {kind: getattr(today, f"{kind}_mtok", None) for kind in _LITELLM_RATES}
    starts = {0, *(tier.start for rate in listed.values() for tier in getattr(rate, "tiers", ()))}
    rates = {
        above: {kind: _rate_above(rate, above) for kind, rate in listed.items() if rate is not None}
        for above in starts
    }
    return model.context_window, _as_tiers(rates)


def _rate_above(rate: Any, tokens: int) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


def _as_tiers(rates: dict[int, dict[str, float]]) -> PriceTiers:
    # A write at 0 means that there is no surcharge, not that those tokens are free.
    return tuple(
        (
            above,
            Price(
                input=rate["input"],
                output=rate["output"],
                cache_read=rate.get("cache_read"),
                cache_write=rate.get("cache_write") or None,
            ),
        )
        for above, rate in sorted(rates.items())
        if {"input", "output"} <= rate.keys()
    )
