"""What is counted from entries: usage, cost, and the settings in force."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from qi_core._messages import CACHE_MODES, THINKING_LEVELS, CacheMode, Reply, ThinkingLevel, Usage
from qi_core._session.entry_format import (
    CACHE_MODE,
    CLEAR,
    NARRATION,
    OFFLOAD,
    QI_KEY,
    QUEUED,
    SUBAGENT_USAGE,
    qi_fields,
)
from qi_core._session.tree import last_branch, starts_turn
from qi_core._util.json import Json, as_object, as_text

_TOKENS = (
    "prompt_tokens",
    "completion_tokens",
    "total_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_SUMMED = frozenset({"llm_calls", *_TOKENS})
_COUNTS = [field.name for field in attrs.fields(Usage) if field.type is int]
_BILLED = [name for name in _COUNTS if name not in ("turns", "context_tokens")]
_SETTINGS = frozenset({"model_change", "thinking_level_change", CACHE_MODE, OFFLOAD, CLEAR, QUEUED})


@attrs.frozen
class BranchSettings:
    """What the entries so far have set."""

    model: str | None = None
    model_given: str | None = None
    """How the host gave that model to a run, if it did so. See `ModelChooser.describe_given`."""
    thinking: ThinkingLevel | None = None
    thinking_chosen: bool = False
    """Whether someone asked for that level, which then outlasts a change of model."""
    cache: CacheMode | None = None
    pruned: bool = False
    """Whether a result or a report has been shortened, offloaded or cleared."""
    queued: frozenset[str] = frozenset()
    """The ids of the queued messages that this branch has neither sent nor handed back."""
    states: Mapping[str, object] = attrs.Factory(dict)
    """The data of the plugins' newest entry of each type."""
    subagents: Mapping[str, Json] = attrs.Factory(dict)
    """What is recorded of each, by id."""

    def linked(self, extra: Json) -> "BranchSettings":
        id = as_text((marks := as_object(extra["subagent"])).get("id"))
        links = {**self.subagents, id: {**self.subagents.get(id, {}), **marks}}
        return attrs.evolve(self, subagents=links)

    def after(self, data: Json) -> "BranchSettings":
        match data:
            case {"type": "model_change", "provider": provider, "model_id": id} if provider and id:
                given = as_text(qi_fields(data).get("given")) or None
                return attrs.evolve(self, model=f"{provider}/{id}", model_given=given)
            case {"type": "thinking_level_change", "thinking_level": level}:
                if level in THINKING_LEVELS:
                    chosen = not qi_fields(data).get("default")
                    return attrs.evolve(self, thinking=level, thinking_chosen=chosen)
            case {"type": kind, "mode": mode} if kind == CACHE_MODE and mode in CACHE_MODES:
                return attrs.evolve(self, cache=mode)
            case {"type": kind} if kind in (OFFLOAD, CLEAR):
                return attrs.evolve(self, pruned=True)
            case {"type": kind, "id": str(id)} if kind == QUEUED:
                return attrs.evolve(self, queued=self.queued | {id})
            case {"type": "custom", "custom_type": str(kind), "data": state}:
                return attrs.evolve(self, states={**self.states, kind: state})
        return self


@attrs.define
class BranchTotals:
    """What a run of entries adds up to, kept current as more of them come."""

    counts: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(_COUNTS, 0))
    money: tuple[float, float | None] | None = (0.0, 0.0)
    """The cost and the cache's saving, while every call has had them."""
    messages: int = 0
    first_prompt: str = ""
    settings: BranchSettings = BranchSettings()
    time: object = None
    """The `ts` of the last entry."""

    @classmethod
    def of(cls, entries: Iterable[Json]) -> "BranchTotals":
        tally = cls()
        tally.extend(entries)
        return tally

    def copy(self) -> "BranchTotals":
        counts = dict(self.counts)
        return BranchTotals(
            counts, self.money, self.messages, self.first_prompt, self.settings, self.time
        )

    def extend(self, entries: Iterable[Json]) -> None:
        counts, data = self.counts, None
        for data in entries:
            kind = data.get("type")
            if kind == "tool":
                counts["tools"] += 1
                if data.get("status") == "error":
                    counts["tool_failures"] += 1
            elif kind == "message":
                self.messages += 1
                if (role := data.get("role")) == "user":
                    counts["turns"] += starts_turn(data)
                    self.first_prompt = self.first_prompt or _opening(data)
                elif role == "assistant" and QI_KEY not in data and data.get("usage"):
                    self._add_usage(as_object(data["usage"]))
                    self.money = None
            elif type(kind) is str and (kind in _SETTINGS or "data" in data):
                self.settings = self.settings.after(data)
            if QI_KEY in data:
                self._add_ours(data, qi_fields(data))
        if data is not None:
            self.time = data.get("ts")

    def _add_ours(self, data: Json, extra: Json) -> None:
        # Our steps are counted one by one, so that a turn that never ended counts too.
        if isinstance(extra.get("usage"), dict):
            is_step = data.get("type") == "message" or data.get("custom_type") == NARRATION
            self._add_call(extra, is_step)
            return
        if "full" in extra:
            self.settings = attrs.evolve(self.settings, pruned=True)
        if "unqueues" in extra:
            left = self.settings.queued - unqueued_by(data)
            self.settings = attrs.evolve(self.settings, queued=left)
        if "subagent" in extra:
            self.settings = self.settings.linked(extra)
            if data.get("type") == SUBAGENT_USAGE:
                self._add_bill(as_object(data.get("used")))

    def _add_call(self, call: Json, is_step: bool) -> None:
        """A side call is paid for, but is no step of the conversation."""
        tokens = call["usage"]
        step = {"turns": 1, "context_tokens": tokens.get("prompt_tokens")} if is_step else {}
        self._add_usage({**tokens, "llm_calls": 1, **step})
        # A reply that broke off before any count adds no cost, as it adds no tokens.
        if tokens or call.get("finish_reason"):
            self._add_money(call)

    def _add_bill(self, used: Json) -> None:
        for name in _BILLED:
            if type(used.get(name)) is int:
                self.counts[name] += used[name]
        self._add_money(used)

    def _add_money(self, paid: Json) -> None:
        cost, saving = paid.get("cost"), paid.get("cache_saving")
        if not (self.money and isinstance(cost, int | float)):
            self.money = None
        elif self.money[1] is not None and isinstance(saving, int | float):
            self.money = (self.money[0] + cost, self.money[1] + saving)
        else:  # a provider that reports its cost does not say what its cache saved
            self.money = (self.money[0] + cost, None)

    def _add_usage(self, usage: Json) -> None:
        counts, total = self.counts, usage.get("total_tokens")
        has_total = type(total) is int and total != 0
        for key, value in usage.items():
            if type(value) is not int:
                continue
            if key in _SUMMED:
                counts[key] += value
                if not has_total and key in ("prompt_tokens", "completion_tokens"):
                    counts["total_tokens"] += value
            elif key == "turns":  # as qi calls steps
                counts["steps"] += value
            elif key == "context_tokens" and value:
                counts[key] = value

    def usage(self) -> Usage:
        cost, saving = (total and round(total, 10) for total in self.money or (None, None))
        return Usage(**self.counts, cost=cost, cache_saving=saving)

    def summary(self) -> Json:
        """What a list shows of a session."""
        return {
            "first_prompt": self.first_prompt,
            "messages": self.messages,
            "turns": self.counts["turns"],
            "tools": self.counts["tools"],
            "total_tokens": self.counts["total_tokens"],
            "cost": round(self.money[0], 10) if self.money else None,
            "model": self.settings.model,
            "time": self.time,
        }


def unqueued_by(data: Json) -> set[str]:
    """Return the ids of the queued messages that an entry sends or hands back."""
    ids = qi_fields(data).get("unqueues")
    return {*map(as_text, ids)} if isinstance(ids, list) else set()


def _opening(message: Json) -> str:
    return " ".join(as_text(message.get("content"))[:1000].split())[:200]


def with_turn_usage(answer: Json, earlier: Iterable[Json]) -> Json:
    """Return an answer with the usage of its turn's `earlier` steps too, as qi wants it."""
    counts = BranchTotals.of([*earlier, answer]).counts
    usage = {key: counts[key] for key in ("llm_calls", "context_tokens", *_TOKENS) if counts[key]}
    return {**answer, "usage": {"turns": counts["steps"], **usage}}


def bill(entries: Sequence[Json]) -> Json | None:
    """Return what a subagent's entries add to its parent's usage, if anything."""
    used = BranchTotals.of(entries).usage()
    counts = {name: count for name in _BILLED if (count := getattr(used, name))}
    return {**counts, "cost": used.cost, "cache_saving": used.cache_saving} if counts else None


def unbilled(entries: Iterable[Json]) -> list[Json]:
    """Leave out what stands for the work of subagents."""
    return [data for data in entries if data.get("type") != SUBAGENT_USAGE]


def seconds_at_work(entries: Sequence[Json]) -> float:
    """Return how long the last turn among the entries had worked, when it last recorded that."""
    records = (qi_fields(data).get("elapsed") for data in reversed(entries))
    return next((seconds for seconds in records if isinstance(seconds, int | float)), 0.0)


def step_usage(reply: Reply) -> Usage:
    prompt, completion = (
        reply.tokens.get("prompt_tokens", 0),
        reply.tokens.get("completion_tokens", 0),
    )
    return Usage(
        steps=1,
        llm_calls=1,
        context_tokens=prompt,
        cost=reply.notes.get("cost"),
        cache_saving=reply.notes.get("cache_saving"),
        **{"total_tokens": prompt + completion, **reply.tokens},
    )


def summarize(entries: Sequence[Json]) -> Json:
    """Compute the summary of a whole session, which describes the branch of its last entry."""
    return BranchTotals.of(last_branch(entries)).summary()
