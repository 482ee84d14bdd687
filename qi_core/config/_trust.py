"""Whether a project is trusted, and what it may set while it is not."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qi_core._util.json import Json
from qi_core.config._files import edit_json, read_json
from qi_core.config._layers import Key, Layer, matches

_HARMLESS = """
    tui theme tuiMode doubleEscapeAction hideThinkingBlock editorPaddingX outputPad quietStartup
    autocompleteMaxVisible defaultThinkingLevel modelThinkingLevels thinkingBudgets outputStyle
    skillsEnabled enableSkillCommands skillCharBudget permissions.deny history.excludePatterns
    compaction.enabled compaction.reserveTokens compaction.keepRecentTokens compaction.warnRatio
    compaction.compactRatio compaction.blockRatio compaction.summaryTokens
    branchSummary.skipPrompt branchSummary.reserveTokens
    context.toolHistory
""".split()  # noqa: SIM905
"""Any other key needs trust, so a new one is safe until someone has thought about it."""


def harmless(data: Mapping[str, Any], at: Key = ()) -> tuple[Json, list[str]]:
    """Return the part of a project's settings that needs no trust, and the names of the rest."""
    kept: Json = {}
    dropped: list[str] = []
    for name, value in data.items():
        dotted = ".".join(key := (*at, name))
        if "." not in name and matches(key, _HARMLESS):
            kept[name] = value
        elif isinstance(value, Mapping) and any(it.startswith(f"{dotted}.") for it in _HARMLESS):
            inner, others = harmless(value, key)
            kept |= {name: inner} if inner else {}
            dropped += others
        elif dotted != "$schema":
            dropped.append(dotted)
    return kept, dropped


def recorded(user_folder: Path, project: Path) -> bool | None:
    """Return the decision in trust.json on a folder, or on the nearest one above it."""
    file = user_folder / "trust.json"
    if not (data := read_json(file)):
        return None
    layer = Layer(scope="user", source=str(file), folder=user_folder, data=data)
    decisions = layer.read(dict[str, bool])
    return next(
        (decisions[it] for it in map(str, (project, *project.parents)) if it in decisions), None
    )


def record(user_folder: Path, project: Path, decision: bool | None) -> None:
    with edit_json(user_folder / "trust.json", private=True) as decisions:
        decisions.pop(str(project), None)
        if decision is not None:
            decisions[str(project)] = decision
