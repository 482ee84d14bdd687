"""What is known about a model, from its name: its window, its price, and how it thinks."""

import functools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import attrs

from qi_core._messages import Price
from qi_core._util.json import Json
from qi_core.models._tables import (
    LiteLLMTable,
    PriceTiers,
    calls_tools,
    from_genai_prices,
    prices_in,
)

_REGULAR = (
    "openai anthropic deepseek gemini openrouter groq mistral xai dashscope moonshot minimax "
    "siliconflow hunyuan mimo qianfan cerebras fireworks together"
)

KEY_VARIABLES: Mapping[str, str] = {
    **{name: f"{name.upper()}_API_KEY" for name in _REGULAR.split()},
    "google": "GEMINI_API_KEY",
    "zhipu": "ZHIPUAI_API_KEY",
    "stepfun": "STEP_API_KEY",
    "volcengine": "ARK_API_KEY",
}
"""The variable in which each provider's key is usually kept."""

COMPATIBLE_SUFFIX = "-compatible"
"""Ends the provider's name for a server that only speaks its protocol. A session that began on a
private server is then never taken up by the provider itself."""

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

NAMES_IN_LITELLM = {
    "google": "gemini",
    "fireworks": "fireworks_ai",
    "together": "together_ai",
    "zhipu": "zai",
    "mimo": "xiaomi_mimo",
    "hunyuan": "tencent",
}
_NAMES_IN_GENAI_PRICES = {
    **{name: name for name in ("openrouter", "groq", "mistral", "cerebras", "deepseek", "minimax")},
    "fireworks_ai": "fireworks",
    "together_ai": "together",
    "fireworks": "fireworks",
    "together": "together",
    "zhipu": "zhipuai",
    "zai": "zai",
    "xai": "x-ai",
    "moonshot": "moonshotai",
    "bedrock": "aws",
    "vertex_ai": "google",
    "azure": "azure",
}
_MAKERS = {"claude": "anthropic", "gpt": "openai", "gemini": "google"}
_THINK_UNASKED = r"o\d|gpt-oss|grok|minimax|glm|kimi-k|qwen[3-9]|mimo|hy\d|step-"
"""Other families whose reasoning models think when they are sent no level."""
RECENT_MODELS = {
    "claude-opus-5-6": (1_000_000, Price(input=4, output=20, cache_read=0.2, cache_write=5)),
    "claude-sonnet-5-6": (1_000_000, Price(input=2, output=10, cache_read=0.1, cache_write=2.5)),
}
"""Windows and prices from genai-prices, for much-used models that litellm's table still lacks.
They save those models' users the import. A row in litellm's table wins over them."""


class ModelName(NamedTuple):
    """A model's name without what a host adds to it, such as `us.anthropic.` or `-v1:0`."""

    text: str
    family: str
    """What comes before the version, such as `claude-sonnet-` or `gpt-`."""
    version: tuple[int, int] | None
    variant: str

    @classmethod
    def of(cls, name: str) -> "ModelName":
        text = name.lower().rpartition("/")[2]
        text = re.sub(r"^([a-z-]+\.)+(?=claude|gpt)|(-v\d+)?[:@].*", "", text)
        if text.startswith("claude"):
            text = text.replace(".", "-")
        found = re.fullmatch(r"(\D+)(\d{1,2})(?:[.p-](\d{1,2})(?![\db]))?(?!\d)(.*)", text)
        if not found:
            return cls(text, text, None, "")
        return cls(text, found[1], (int(found[2]), int(found[3] or 0)), found[4])

    @property
    def brand(self) -> str:
        return self.text.partition("-")[0]

    @property
    def maker(self) -> str | None:
        """Who sets the list price, if the name means the same model on any server."""
        return None if self.text.startswith("gpt-oss") else _MAKERS.get(self.brand)


@attrs.frozen(kw_only=True)
class ModelFacts:
    """What the tables say about a model. None means that they do not say."""

    name: ModelName
    window: int | None = None
    max_output: int | None = None
    prices: PriceTiers = ()
    reasons: bool | None = None
    vision: bool | None = None
    efforts: tuple[str, ...] = ("minimal", "low", "medium", "high")
    """The values of `EFFORTS` that the model accepts."""
    thinks_unasked: bool = False
    adaptive: bool = False
    """Whether it is a Claude that takes an effort, where older ones take a token budget."""
    thinking_off: Literal["disabled", "between_tools"] | None = None
    """The type of thinking that stops a Claude which thinks unasked, if any does."""
    caches: bool = False
    responses_only: bool = False
    inherited: bool = False
    """Whether litellm's table lacks the model, so that these facts are a relative's."""

    @property
    def binds_reasoning(self) -> bool:
        """Whether the model refuses its own reasoning once anything before it has changed."""
        return self.adaptive and (self.name.version is None or self.name.version >= (5, 1))

    @property
    def needs_responses(self) -> bool:
        """Whether the model can think beside tools only in OpenAI's Responses API."""
        is_recent_gpt = self.name.family == "gpt-" and (self.name.version or (0, 0)) >= (5, 4)
        return self.responses_only or is_recent_gpt


@functools.lru_cache(maxsize=256)
def model_facts(provider: str, name: str) -> ModelFacts:
    """Look a model up. This blocks, because it reads the tables."""
    provider = provider.removesuffix(COMPATIBLE_SUFFIX)
    is_hosted = provider in KEY_VARIABLES or provider in _NAMES_IN_GENAI_PRICES
    is_hosted = is_hosted and provider not in ("openai", "anthropic", "gemini", "google")
    name = name.removeprefix("responses/")  # which names the API, not the model
    table, parsed = LiteLLMTable(), ModelName.of(name)
    row = table.row(f"{NAMES_IN_LITELLM.get(provider, provider)}/{name}") or table.row(name)
    facts = facts_from_row(row, parsed)
    if provider == "zhipu":  # litellm has the same models at the prices of Z.ai, which differ
        facts = attrs.evolve(facts, prices=())
    # On a private server, a name such as "qwen3" says too little about what is running.
    if (facts.window and facts.prices) or not (is_hosted or parsed.maker):
        return facts
    if not row:
        facts = attrs.evolve(_from_relatives(table, parsed), inherited=True)
    if not row and name in RECENT_MODELS and provider == "anthropic":
        size, price = RECENT_MODELS[name]
        return attrs.evolve(facts, window=size, prices=((0, price),))
    if seller := _NAMES_IN_GENAI_PRICES.get(provider) or parsed.maker:
        window, prices = from_genai_prices(seller, name)
        window = (row and facts.window) or window or facts.window
        facts = attrs.evolve(facts, window=window, prices=facts.prices or prices)
    return facts


def facts_from_row(row: Json, name: ModelName) -> ModelFacts:
    """Read a row of litellm's table."""
    if not row:
        return ModelFacts(name=name)
    sizes = {key: value for key, value in row.items() if type(value) is int and value > 0}
    reasons, always = bool(row.get("supports_reasoning")), bool(row.get("thinking_always_on"))
    efforts = row.get("reasoning_effort_levels") or [
        effort
        for effort in EFFORTS
        if row.get(f"supports_{effort}_reasoning_effort", effort in ("low", "medium", "high"))
    ]
    if name.brand == "claude":
        unasked = always or bool(row.get("thinking_on_by_default"))
    else:
        is_known = bool(name.maker or re.match(_THINK_UNASKED, name.text))
        unasked = is_known or "supports_none_reasoning_effort" in row
        unasked = unasked or "reasoning_effort_levels" in row
    between_tools = row.get("supports_between_tools_thinking")
    return ModelFacts(
        name=name,
        window=sizes.get("max_input_tokens"),
        max_output=sizes.get("max_output_tokens"),
        prices=prices_in(row),
        reasons=reasons,
        vision=bool(row.get("supports_vision")),
        efforts=tuple(efforts),
        thinks_unasked=reasons and unasked,
        adaptive=bool(row.get("supports_adaptive_thinking")),
        thinking_off="between_tools" if between_tools else None if always else "disabled",
        caches=bool(row.get("supports_prompt_caching")),
        responses_only=row.get("mode") == "responses",
    )


def _from_relatives(table: LiteLLMTable, name: ModelName) -> ModelFacts:
    """Describe a model by another host's row for it, or else by the newest of its family.

    Prices never carry over, and a window carries over only for the same model.
    """
    family = name.family if name.version else f"{name.brand}-"
    relatives = _relatives(table, family, name)
    if not relatives and name.brand == "claude" and name.version:  # a new line of Claude
        relatives = _relatives(table, "claude-opus-", name)
    same = [table.row(key) for key, other in relatives if other.text == name.text]
    if same := [row for row in same if calls_tools(row)]:
        # Hosts differ, and too large a window does less harm: the server then says so.
        window = max(row.get("max_input_tokens") or 0 for row in same) or None
        fullest = max(same, key=lambda row: sum(value is True for value in row.values()))
        return attrs.evolve(facts_from_row(fullest, name), window=window, prices=())
    for key, other in relatives if name.version or name.brand == "gemini" else ():
        if other.version and calls_tools(row := table.row(key)):
            facts = attrs.evolve(
                facts_from_row(row, name), window=None, prices=(), responses_only=False
            )
            if other.version == name.version:
                return facts
            # Newer models tend to lose the ways to stop thinking, and all of them take "low".
            efforts = tuple(effort for effort in facts.efforts if effort not in ("none", "minimal"))
            return attrs.evolve(facts, efforts=efforts, thinking_off=None)
    return ModelFacts(name=name)


def _relatives(table: LiteLLMTable, family: str, name: ModelName) -> list[tuple[str, ModelName]]:
    """Return the family's models that are no newer than this one, the closest first."""
    found = [(key, ModelName.of(text)) for key, text in table.names(family).items()]
    newest = name.version or (99, 99)
    found = [
        (key, other)
        for key, other in found
        if other.text == name.text
        or (other.family == family and (0,) < (other.version or ()) <= newest)
    ]

    def closeness(relative: tuple[str, ModelName]) -> tuple[object, ...]:
        key, other = relative
        is_makers = "/" not in key.removeprefix("gemini/")  # other hosts' keys have a prefix
        return other.version or (), other.variant == name.variant, is_makers, -len(key)

    return sorted(found, key=closeness, reverse=True)
