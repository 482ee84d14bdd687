"""What a runtime knows about its model: what the model says, and the catalogue for the rest."""

from typing import NamedTuple

import attrs

from qi_core._messages import Reply, charge
from qi_core._protocols import Model
from qi_core.models._catalog import ModelFacts, model_facts
from qi_core.models._tables import PriceTiers
from qi_core.network import is_loopback

_OLLAMA_PORT = ":11434"


def full_name(model: Model) -> str:
    """Return `provider/name`, the name under which a session records the model."""
    return f"{model.provider}/{model.name}"


class _Setting(NamedTuple):
    meaning: str
    in_json: str
    in_python: str


@attrs.frozen(kw_only=True)
class Profile:
    """A model's size, price and abilities."""

    window: int | None
    max_tokens: int | None
    """The longest reply that it can give."""
    fixed_limit: bool
    """Whether the host gave that, as the limit of every request."""
    reasons: bool
    vision: bool
    binds_reasoning: bool
    uses_think_tags: bool
    prices: PriceTiers
    reports_cost: bool
    """Whether the provider says what each request cost, so that no price is needed."""

    @classmethod
    def of(cls, model: Model) -> "Profile":
        """Describe a model. This blocks."""
        facts, price = _facts(model), getattr(model, "price", None)
        reasons, vision = getattr(model, "reasoning", None), getattr(model, "vision", None)
        limit = getattr(model, "max_tokens", None)
        return cls(
            window=model.context_window or facts.window,
            max_tokens=limit or facts.max_output,
            fixed_limit=bool(limit),
            reasons=bool(facts.reasons if reasons is None else reasons),
            vision=bool(facts.vision if vision is None else vision),
            binds_reasoning=facts.binds_reasoning,
            # Claude, GPT and Gemini never reason in tags, so from them a tag is part of the answer.
            uses_think_tags=not facts.name.maker,
            prices=((0, price),) if price else facts.prices,
            reports_cost=model.provider == "openrouter" or _host(model) == "openrouter.ai",
        )

    def record_cost(self, reply: Reply) -> None:
        """Note on a reply what it cost, if that can be known. The provider's own figure wins."""
        prompt = reply.tokens.get("prompt_tokens", 0)
        if price := next((price for above, price in reversed(self.prices) if prompt > above), None):
            reply.notes["cost"], reply.notes["cache_saving"] = charge(price, reply.tokens)
        if reply.cost is not None:
            reply.notes["cost"] = reply.cost
            if not (
                reply.tokens.get("cache_read_tokens") or reply.tokens.get("cache_write_tokens")
            ):
                reply.notes["cache_saving"] = 0.0

    def notice_of_unknowns(self, model: Model, *, is_new: bool) -> str | None:
        """Return a notice that names what is not known about the model, and how to supply it.

        A session to which the model is not new is told only if it risks losing text.
        """
        name = full_name(model)
        if _is_ollama(model) and not self.window:
            return (
                f"The context window of {name} is not known. Ollama's default may be only 4,096 "
                "tokens, and Ollama silently drops what does not fit. Start it with "
                "OLLAMA_CONTEXT_LENGTH=64000, and give the model the same number as "
                "contextWindow in models.json, or as context_window= in Python."
            )
        if not is_new:
            return None
        facts = _facts(model)
        # A model on this machine has no price to ask for, unless it may be a relay's Claude or GPT.
        is_local = _is_ollama(model) or is_loopback(f"//{_host(model)}")
        is_free = is_local and (model.context_window or not facts.name.maker)
        has_cost = self.prices or self.reports_cost or is_free
        reasons = _said(model, "reasoning", facts.reasons)
        # Whoever has given a window has described the model, and is not asked for more.
        if self.window and has_cost and (model.context_window or reasons is not None):
            return None
        is_known = {
            _Setting("its context window", "contextWindow", "context_window="): self.window,
            _Setting("its price", "cost", "price="): has_cost,
            _Setting("whether it thinks", "reasoning", "reasoning="): reasons is not None,
            _Setting("whether it takes images", "input", "vision="): (
                _said(model, "vision", facts.vision) is not None
            ),
        }
        unknown = [setting for setting, known in is_known.items() if not known]
        what, in_json, in_python = (", ".join(column) for column in zip(*unknown, strict=True))
        return (
            f"Not known about {name}: {what}. Set {in_json} for the model in models.json, "
            f"or pass {in_python} in Python."
        )


def _facts(model: Model) -> ModelFacts:
    facts = model_facts(model.provider, model.name)
    # The tables have the most that the model could take, and Ollama loads it with far less.
    return attrs.evolve(facts, window=None) if _is_ollama(model) else facts


def _said(model: Model, attribute: str, otherwise: bool | None) -> bool | None:
    given: bool | None = getattr(model, attribute, None)
    return otherwise if given is None else given


def _host(model: Model) -> str:
    return str(getattr(model, "host", ""))


def _is_ollama(model: Model) -> bool:
    return model.provider.startswith("ollama") or _host(model).endswith(_OLLAMA_PORT)
