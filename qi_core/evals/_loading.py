"""Finding cases, validating them, and choosing among them."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import pydantic
import regex

from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals._case import OTHER_NAMES, Case, Difficulty, Mode, Spec, as_case
from qi_core.evals._masking import masker
from qi_core.evals._parsing import parse
from qi_core.evals._schema import Part, Some, compiled

_SUFFIXES = (".yaml", ".yml", ".json")
_WHY = {
    "missing": "this key is needed.",
    "model_type": "give an object, with keys.",
    "string_type": "give text. Put quotes around what reads as a number, a date, yes or no.",
    "float_type": "give a number. YAML reads 1e-3 as text, so write 0.001.",
    "string_pattern_mismatch": "give a name of letters, digits, '-' and '_'.",
    "too_short": "this is empty. Fill it in, or leave it out.",
    "string_too_short": "this is empty. Fill it in, or leave it out.",
}


class _Suite(Part):
    cases: Some[Spec]


def load_cases(
    *sources: str | os.PathLike[str] | Mapping[str, Any],
    grep: str | None = None,
    tags: Collection[str] = (),
    exclude_tags: Collection[str] = (),
    difficulties: Collection[str] = (),
    modes: Collection[str] = (),
) -> list[Case]:
    """Return the cases in these files, folders and dicts that pass every filter.

    Raises `ConfigError` for a case that is wrong, whether it is chosen or not, and `InvalidInput`
    for a wrong filter or if no case is chosen.

    Args:
        sources: A folder is searched at every depth for .yaml, .yml and .json files.
        grep: A regular expression to find in the id or the name. It ignores case.
        tags: A case needs one of these.
        exclude_tags: A case must have none of these.
        difficulties: Any of "easy", "medium" and "hard".
        modes: Any of "scripted", "subprocess" and "real".
    """
    if any(isinstance(it, str) for it in (tags, exclude_tags, difficulties, modes)):
        raise InvalidInput("Each filter but grep takes a list, not one string.")
    modes = [OTHER_NAMES.get(it, it) for it in modes]
    for given, known in ((modes, get_args(Mode)), (difficulties, get_args(Difficulty))):
        for unknown in {*given} - {*known}:
            raise InvalidInput(f"No case can be {unknown!r:.60}. Use {', '.join(known)}.")
    if grep == "":  # as from a variable that is not set
        raise InvalidInput("grep is empty. Give a pattern, or leave it out.")
    try:
        sought = compiled(grep or "", regex.IGNORECASE)
    except ValueError as error:
        raise InvalidInput(f"grep is {grep!r:.60}, but {error}") from None

    try:
        cases = [case for source in sources for case in _cases_in(source)]
    except ConfigError as error:  # which may quote a word of the file
        raise ConfigError(masker()(str(error))) from None
    check_distinct(cases)
    chosen = [
        it
        for it in cases
        if (sought.search(it.id) or sought.search(it.name))
        and (not tags or {*tags} & {*it.tags})
        and not {*exclude_tags} & {*it.tags}
        and (not difficulties or it.difficulty in difficulties)
        and (not modes or it.mode in modes)
    ]
    if not chosen:
        raise InvalidInput(
            f"The filters leave none of the {len(cases)} cases. Loosen them."
            if cases
            else "There is no case. Give a .yaml or .json file, or a folder with some."
        )
    return [*map(as_case, chosen)]


def check_distinct(cases: Iterable[Spec]) -> None:
    """Ids name files, and some file systems take Ab for ab."""
    seen: dict[str, Spec] = {}
    for case in cases:
        if other := seen.get(case.id.lower()):
            places = dict.fromkeys(str(it.file or "a dict") for it in (other, case))
            raise ConfigError(
                f"Two cases have the id {case.id}, in {' and '.join(places)}. Give each just once."
            )
        seen[case.id.lower()] = case


def _cases_in(source: str | os.PathLike[str] | Mapping[str, Any]) -> Sequence[Spec]:
    if isinstance(source, Mapping):
        return _validated(dict(source), None)
    path = Path(source)
    return _search(path) if os.path.isdir(path) else _validated(parse(path), path)


def _search(top: Path) -> list[Spec]:
    """Read the files under a folder, but for those in a folder that a case copies."""
    read: dict[Path, Sequence[Spec] | ConfigError] = {}
    copied: set[Path] = set()
    searched: set[str] = set()

    def is_ours(path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not path.name.startswith(".") and copied.isdisjoint([real, *real.parents])

    def refuse(error: OSError) -> None:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in searched:  # a link has led here again
            folders.clear()
            continue
        searched.add(real)
        for file in sorted(Path(folder, it) for it in names if it.lower().endswith(_SUFFIXES)):
            try:
                read[file] = cases = _cases_in(file) if is_ours(file) else []
                copied.update(it for case in cases for it in _folders_of(case) if it)
            except ConfigError as error:  # which counts unless a later case claims the file
                read[file] = error
        folders[:] = sorted(it for it in folders if is_ours(Path(folder, it)))

    found: list[Spec] = []
    # A broken case claims no fixture. Its own error is the one to show, and it lies higher up.
    for file in sorted(filter(is_ours, read), key=lambda it: len(it.parts)):
        if isinstance(content := read[file], ConfigError):
            raise content
        found += content
    return found


def _folders_of(case: Spec) -> tuple[Path | None, Path | None]:
    return case.setup.fixture, case.verify.files if case.verify else None


def _validated(data: object, file: Path | None) -> Sequence[Spec]:
    context = {"file": file, "folder": file.parent if file else Path()}
    try:
        if isinstance(data, dict) and "cases" in data:
            return _Suite.model_validate(data, context=context).cases
        return [Spec.model_validate(data, context=context)]
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
    why = _WHY.get(first["type"], first["msg"].removeprefix("Value error, "))
    place = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in first["loc"])
    message = f"{file or 'A case'} is wrong at {place.lstrip('.') or 'the top'}: {why}"
    raise ConfigError(message if message.endswith((".", "?")) else f"{message}.")
