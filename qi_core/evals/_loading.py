"""Loading cases: finding their files, parsing and validating those, and applying the filters."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import attrs
import pydantic
import regex
import yaml

from qi_core.config import Root
from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals._fields import OneOrMore, StrictModel, compile_regex
from qi_core.evals._masking import make_mask
from qi_core.evals._schema import MODE_ALIASES, CaseSpec, Difficulty, Mode

_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_YAML_VALUES = 200_000

_ERROR_MESSAGES = {
    "missing": "this key is needed.",
    "model_type": "give an object, with keys.",
    "string_type": "give text. Put quotes around text that looks like a number, a date, yes or no.",
    "float_type": "give a number. YAML reads 1e-3 as text, so write 0.001.",
    "string_pattern_mismatch": "give a name of letters, digits, '-' and '_'.",
    "too_short": "this is empty. Fill it in, or leave it out.",
    "string_too_short": "this is empty. Fill it in, or leave it out.",
}
"""Messages to show in place of pydantic's, by the type of its error."""


@attrs.frozen(kw_only=True)
class Case:
    """A task for an agent or a program, with assertions about the outcome.

    `run` accepts only the cases that `load_cases` returns.
    """

    id: str
    name: str
    mode: Mode
    tags: tuple[str, ...]
    difficulty: Difficulty | None
    file: Path | None
    """The file that defines the case, or None if the case was given as a dict."""
    _spec: CaseSpec | None = attrs.field(default=None, init=False, repr=False, hash=False)


def spec_of(case: object) -> CaseSpec | None:
    """Return the whole definition of a `Case` from `load_cases`, or None for any other object."""
    if not isinstance(case, Case):
        return None
    return case._spec  # noqa: SLF001  this module's own class, which hides the field from users


def _make_case(spec: CaseSpec) -> Case:
    case = Case(
        id=spec.id,
        name=spec.name,
        mode=spec.mode,
        tags=tuple(spec.tags),
        difficulty=spec.difficulty,
        file=spec.file,
    )
    # The class is frozen, and the schema is kept out of its public constructor.
    object.__setattr__(case, "_spec", spec)
    return case


def load_cases(
    *sources: str | os.PathLike[str] | Mapping[str, Any],
    grep: str | None = None,
    tags: Collection[str] = (),
    exclude_tags: Collection[str] = (),
    difficulties: Collection[str] = (),
    modes: Collection[str] = (),
) -> list[Case]:
    """Return the cases in these files, folders and dicts that pass every filter.

    Raises `ConfigError` for an invalid case, even if the filters would leave it out. Raises
    `InvalidInput` for an invalid filter, or if no case is selected.

    Args:
        sources: Files, folders and dicts. A folder is searched at every depth for .yaml, .yml
            and .json files.
        grep: A regular expression to find in a case's id or name. It is case-insensitive.
        tags: A case must have at least one of these tags.
        exclude_tags: A case must have none of these tags.
        difficulties: Any of "easy", "medium" and "hard".
        modes: Any of "scripted", "subprocess" and "real".
    """
    if any(isinstance(values, str) for values in (tags, exclude_tags, difficulties, modes)):
        raise InvalidInput("Every filter except grep takes a list, not one string.")
    modes = [MODE_ALIASES.get(mode, mode) for mode in modes]
    _check_choices(modes, get_args(Mode))
    _check_choices(difficulties, get_args(Difficulty))
    pattern = _compile_grep(grep)

    try:
        cases = [case for source in sources for case in _read_source(source)]
    except ConfigError as error:
        # The message may quote a word of the file, which could be a key.
        mask = make_mask()
        raise ConfigError(mask(str(error))) from None
    if not cases:
        raise InvalidInput("There is no case. Give a .yaml or .json file, or a folder with some.")
    check_unique_ids(cases)

    selected = [
        _make_case(case)
        for case in cases
        if (pattern.search(case.id) or pattern.search(case.name))
        and (not tags or any(tag in tags for tag in case.tags))
        and not any(tag in exclude_tags for tag in case.tags)
        and (not difficulties or case.difficulty in difficulties)
        and (not modes or case.mode in modes)
    ]
    if not selected:
        raise InvalidInput(f"The filters leave none of the {len(cases)} cases. Loosen them.")
    return selected


def _check_choices(values: Iterable[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise InvalidInput(f"No case can be {value!r:.60}. Use {', '.join(choices)}.")


def _compile_grep(grep: str | None) -> regex.Pattern[str]:
    # An empty pattern probably comes from a shell variable that is not set.
    if grep == "":
        raise InvalidInput("grep is empty. Give a pattern, or leave it out.")
    try:
        return compile_regex(grep or "", regex.IGNORECASE)
    except ValueError as error:
        raise InvalidInput(f"grep is {grep!r:.60}, but {error}") from None


def check_unique_ids(cases: Iterable[CaseSpec]) -> None:
    """Raise ConfigError if two cases have the same id.

    Ids that differ only in capitals count as the same. An id is used in file names, and some file
    systems ignore capitals.
    """
    cases_by_id: dict[str, CaseSpec] = {}
    for case in cases:
        if earlier := cases_by_id.get(case.id.lower()):
            places = dict.fromkeys(str(spec.file or "a dict") for spec in (earlier, case))
            raise ConfigError(
                f"Two cases have the id {case.id}, in {' and '.join(places)}. Use each id once."
            )
        cases_by_id[case.id.lower()] = case


# Finding and validating cases


class _Suite(StrictModel):
    """A file that holds several cases."""

    cases: OneOrMore[CaseSpec]


def _read_source(source: str | os.PathLike[str] | Mapping[str, Any]) -> Sequence[CaseSpec]:
    if isinstance(source, Mapping):
        return _validate(dict(source), None)
    path = Path(source)
    if os.path.isdir(path):
        return _search_folder(path)
    return _validate(_parse_file(path), path)


def _search_folder(top: Path) -> list[CaseSpec]:
    """Return the cases under a folder, skipping hidden files and the folders that cases copy."""
    outcomes: dict[Path, Sequence[CaseSpec] | ConfigError] = {}
    copied_folders: set[Path] = set()
    visited: set[str] = set()

    def is_searched(path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not path.name.startswith(".") and copied_folders.isdisjoint([real, *real.parents])

    def raise_unreadable(error: OSError) -> None:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(top, onerror=raise_unreadable, followlinks=True):
        real_folder = os.path.realpath(folder)
        if real_folder in visited:  # A link has led here again.
            subfolders.clear()
            continue
        visited.add(real_folder)
        files = sorted(Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES))
        for file in filter(is_searched, files):
            try:
                file_cases = _read_source(file)
            except ConfigError as error:
                # This is no error if a later case shows that the file is in a copied folder.
                outcomes[file] = error
            else:
                outcomes[file] = file_cases
                copied_folders.update(_copied_folders(file_cases))
        subfolders[:] = sorted(name for name in subfolders if is_searched(Path(folder, name)))

    # The fixture of an invalid case is not known, so its files have been read as cases too. Going
    # from the top down raises the case's own error, and not that of a file in its fixture.
    cases: list[CaseSpec] = []
    for file in sorted(filter(is_searched, outcomes), key=lambda path: len(path.parts)):
        outcome = outcomes[file]
        if isinstance(outcome, ConfigError):
            raise outcome
        cases += outcome
    return cases


def _copied_folders(cases: Iterable[CaseSpec]) -> list[Path]:
    """Return the folders that the cases copy into their workspaces."""
    folders = []
    for case in cases:
        if case.setup.fixture:
            folders.append(case.setup.fixture)
        if case.verify and case.verify.files:
            folders.append(case.verify.files)
    return folders


def _validate(data: object, file: Path | None) -> Sequence[CaseSpec]:
    """Return the cases in parsed data, or raise a ConfigError that names the first mistake."""
    context = {"file": file, "folder": file.parent if file else Path()}
    try:
        if isinstance(data, dict) and "cases" in data:
            return _Suite.model_validate(data, context=context).cases
        return [CaseSpec.model_validate(data, context=context)]
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
    reason = _ERROR_MESSAGES.get(first["type"], first["msg"].removeprefix("Value error, "))
    if not reason.endswith((".", "?")):
        reason += "."
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    raise ConfigError(f"{file or 'A case'} is wrong at {place.lstrip('.') or 'the top'}: {reason}")


# Parsing YAML and JSON


def _parse_file(file: Path) -> object:
    """Return the data in a file, or raise ConfigError.

    This is stricter than the parsers, which accept repeated keys and any number of YAML aliases.
    """
    text = Root(file).read_text(file)
    try:
        if file.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_make_object)
        _check_yaml_nodes(yaml.compose(text, yaml.SafeLoader))
        return yaml.safe_load(text)
    except json.JSONDecodeError as error:
        problem = f"is not JSON at line {error.lineno}: {error.msg}"
    except yaml.MarkedYAMLError as error:  # Its whole message would quote the file.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"is not YAML at line {line}: {error.problem}"
    except RecursionError:
        problem = "nests too deeply"
    except (yaml.YAMLError, ValueError) as error:
        problem = f"cannot be used: {str(error).splitlines()[0]}"
    except (LookupError, AttributeError):  # PyYAML raises these for values such as `!!bool x`.
        problem = "has a value that does not fit its !! tag"
    raise ConfigError(f"{file} {problem}. Fix it.")


def _make_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _check_unique_keys(key for key, _ in pairs)
    return dict(pairs)


def _check_yaml_nodes(root: yaml.Node | None) -> None:
    """Raise ValueError for a repeated key, or if the document has too many values.

    A value is counted once for each alias that leads to it, and before any value is built, because
    a small file of aliases can expand to fill the memory.
    """
    pending = [root]
    for _ in range(_MAX_YAML_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _check_unique_keys(keys, f" in the object at line {node.start_mark.line + 1}")
            for key, value in node.value:
                pending += [key, value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        if len(pending) > _MAX_YAML_VALUES:
            break
    raise ValueError(
        f"with its aliases expanded, it is past the limit of {_MAX_YAML_VALUES:,} values"
    )


def _check_unique_keys(keys: Iterable[str], where: str = "") -> None:
    for key, count in Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key:.60} is given twice{where}")
