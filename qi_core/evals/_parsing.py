"""Reading YAML or JSON, and refusing what their parsers let through."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import yaml

from qi_core.config import Root
from qi_core.errors import ConfigError

_MOST_VALUES = 200_000


def parse(file: Path) -> object:
    """Return a file's values, or raise ConfigError."""
    text = Root(file).read_text(file)
    try:
        if file.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_object)
        _check(yaml.compose(text, yaml.SafeLoader))
        return yaml.safe_load(text)
    except json.JSONDecodeError as error:
        problem = f"is not JSON at line {error.lineno}: {error.msg}"
    except yaml.MarkedYAMLError as error:  # whose own message quotes the file
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"is not YAML at line {line}: {error.problem}"
    except RecursionError:
        problem = "nests too deeply"
    except (yaml.YAMLError, ValueError) as error:
        problem = f"cannot be used: {str(error).splitlines()[0]}"
    except (LookupError, AttributeError):  # as PyYAML fails at `!!bool x`
        problem = "has a value that does not fit its !! tag"
    raise ConfigError(f"{file} {problem}. Fix it.")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _check_unique(key for key, _ in pairs)
    return dict(pairs)


def _check(root: yaml.Node | None) -> None:
    """Visit each value as often as aliases lead to it, before any of them is built."""
    waiting = [root]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _check_unique(keys, f" in the object at line {node.start_mark.line + 1}")
            waiting += (part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
        if len(waiting) > _MOST_VALUES:
            break
    raise ValueError(f"with its aliases it is past the limit of {_MOST_VALUES:,} values")


def _check_unique(keys: Iterable[str], where: str = "") -> None:
    for key, count in Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key:.60} is given twice{where}")
