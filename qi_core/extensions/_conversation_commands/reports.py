"""What /context, /usage and /cache show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import attrs

from qi_core import Entry, Preview, Session, Usage
from qi_core.commands import Invocation, Outcome, Table

_SIDE_CALLS = {
    "summary": "summaries",
    "plugin": "titles and other side calls",
    "cut_reply": "replies that were cut off",
    "keepalive": "keeping the cache warm",
}
_RESHAPING = {
    "compaction": "a summary replaced older history",
    "qi_core.offload": "large results were offloaded",
    "qi_core.clear": "old results were cleared",
}
_MODES = {
    "auto": "marks go to the providers that are known to need them",
    "on": "marks go to those providers, and to a Claude behind any relay",
    "off": "no marks are sent, though a provider may cache by itself",
}


async def preview(call: Invocation) -> Preview:
    return await call.runtime.preview(call.session, workspace=call.workspace, context=call.context)


def context(now: Preview) -> Outcome:
    def row(name: str, tokens: int) -> list[str]:
        return [name, f"{tokens:,}", *([f"{tokens / now.window:.1%}"] if now.window else [])]

    rows = []
    for name, tokens in now.parts.items():
        rows.append(row(name.replace("_", " ").capitalize(), tokens))
        if name == "system_prompt":
            scale = tokens / sum(now.instructions.values())
            rows += [row(f"- {part}", round(it * scale)) for part, it in now.instructions.items()]
    rows.append(row("Next request", now.tokens))
    limits = {
        "Warning at": now.warn_at,
        "Compaction at": now.compact_at,
        "Stop at": now.block_at,
        "Reply limit": now.reply_tokens,
        "Window": now.window,
    }
    rows += [row(name, tokens) for name, tokens in limits.items() if tokens]
    text = "The window is not known, so history is compacted only when the provider refuses it."
    if now.model is None:
        text = "No model can be used, and /model says why."
    elif now.window and not now.compact_at:
        text = f"State: {now.state}. Compaction is off."
    elif now.compact_at:
        text = (
            f"State: {now.state}; {max(now.compact_at - now.tokens, 0):,} tokens until compaction."
        )
    hidden = ("system_prompt", "tools", "prefix", "notices")
    return Outcome(
        table=Table(columns=["Part", "Tokens", "Of window"][: len(rows[0])], rows=rows),
        text=f"{text} Sizes are the provider's last count, and estimates.",
        notices=now.notices,
        data=attrs.asdict(now, filter=lambda field, _: field.name not in hidden),
    )


def _ours(entry: Entry) -> Mapping[str, Any]:
    extra = entry.get("qi_core")
    return extra if isinstance(extra, dict) else {}


def _is_step(entry: Entry) -> bool:
    return entry.type in ("message", "custom") and "usage" in _ours(entry)


def usage(session: Session) -> Outcome:
    branch = session.branch()
    if not session.usage(session.entries).llm_calls:
        return Outcome(text="This session has not called a model.", data={})
    turn = next((i for i in reversed(range(len(branch))) if branch[i].starts_turn), 0)
    scopes: dict[str, Sequence[Entry]] = {
        "last_step": [entry for entry in branch if _is_step(entry)][-1:],
        "last_turn": branch[turn:],
        "session": branch,
        **({"all_branches": session.entries} if session.branch_points else {}),
    }
    models: dict[str, list[Entry]] = defaultdict(list)
    purposes: dict[str, list[Entry]] = defaultdict(list)
    for entry in branch:
        if entry.type == "qi_core.bill":
            purposes["subagents"].append(entry)
        elif "usage" in (extra := _ours(entry)):
            models[str(extra.get("model"))].append(entry)
            if not _is_step(entry):
                purpose = entry.get("purpose", "summary" if "summary" in entry else None)
                purposes[_SIDE_CALLS.get(str(purpose), _SIDE_CALLS["plugin"])].append(entry)
    sums = {name: session.usage(entries) for name, entries in scopes.items() if entries}
    shares = {**(models if len(models) > 1 else {}), **purposes}
    parts = {name: session.usage(entries) for name, entries in shares.items()}
    rows = [_row(name.replace("_", " ").capitalize(), it) for name, it in sums.items()]
    place = [*sums].index("session") + 1 if "session" in sums else len(rows)
    rows[place:place] = [_row(f"- {name}", it) for name, it in parts.items()]
    total = session.usage()
    text = "The cost is unknown, since a model has no known price or a call was not counted."
    if not total.total_tokens:
        text = "The provider has given no counts."
    elif total.cost is not None and total.cache_saving is not None:
        uncached = _dollars(total.cost + total.cache_saving)
        text = f"With no cache the session would have cost {uncached}."
    columns = ["", "Calls", "Input", "Cache read", "Cache write", "Output", "Cost", "Saved"]
    data = {name: attrs.asdict(it) for name, it in sums.items()}
    data["parts"] = {name: attrs.asdict(it) for name, it in parts.items()}
    return Outcome(table=Table(columns=columns, rows=rows), text=text, data=data)


def _row(name: str, it: Usage) -> list[str]:
    cached = (it.cache_read_tokens, it.cache_write_tokens)
    counts = (it.prompt_tokens, *cached, it.completion_tokens)
    shown = [f"{count:,}" if it.total_tokens else "-" for count in counts]
    return [name, f"{it.llm_calls:,}", *shown, _dollars(it.cost), _dollars(it.cache_saving)]


def _dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"{'-' * (amount < 0)}${abs(amount):,.4f}"


def cache(session: Session, now: Preview) -> Outcome:
    steps = [entry for entry in session.branch() if _is_step(entry)]
    rates = {
        "hit_rate": _rate(session.usage(steps)),
        "last_hit_rate": _rate(session.usage(steps[-1:])),
    }
    changes = _changes(session, now)
    earlier = [(number, it) for number, it in enumerate(changes[:-1], 2) if it]
    last_step, last = earlier[-1] if earlier else (0, [])
    upcoming = changes[-1] if changes else []
    shown = {
        name: "no counts" if it is None else f"{it:.0%} of input" for name, it in rates.items()
    }
    rows = [
        ["Mode", f"{now.cache}: {_MODES[now.cache]}"],
        ["Hit rate", shown["hit_rate"]],
        ["Last step", shown["last_hit_rate"]],
        ["Last change", f"before step {last_step:,}: {'; '.join(last)}" if last else "none"],
        ["Next request", "; ".join(upcoming) or ("extends the last" if steps else "is the first")],
        ["Keepalive", f"every {now.keepalive:g} s while idle" if now.keepalive else "off"],
    ]
    data = {"mode": now.cache, **rates, "last_change": last, "next_change": upcoming}
    return Outcome(
        table=Table(columns=["", ""], rows=rows), data={**data, "keepalive": now.keepalive}
    )


def _rate(used: Usage) -> float | None:
    return used.cache_read_tokens / used.prompt_tokens if used.prompt_tokens else None


def _changes(session: Session, now: Preview) -> list[list[str]]:
    """Return what kept each step after the first, and then the next, from extending the last."""
    states: list[tuple[Mapping[str, str], object, list[str]]] = []
    prefix: Mapping[str, str] | None = None
    reshaped: list[str] = []
    for entry in session.branch():
        if entry.type in _RESHAPING:
            reshaped = [*dict.fromkeys([*reshaped, _RESHAPING[entry.type]])]
        elif _is_step(entry):
            extra = _ours(entry)
            prefix = extra["prefix"] if isinstance(extra.get("prefix"), dict) else prefix
            states.append((prefix or {}, extra.get("model"), reshaped))
            reshaped = []
    states.append((now.prefix, now.model, reshaped))
    return [
        [*([f"the model became {model}"] if model != was else []), *_differences(old, new), *steps]
        for (old, was, _), (new, model, steps) in pairwise(states)
    ]


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    found = [
        f"{name} {'was added' if name not in old else 'changed' if name in new else 'was removed'}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    return found or (["the order of the parts changed"] if [*old] != [*new] else [])
