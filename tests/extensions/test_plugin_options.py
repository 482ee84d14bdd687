"""The functions that make the built-in plugins refuse a mistake at once, and say what it is."""

from pathlib import Path

import pytest

from qi_core import extensions, tool
from qi_core.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("coding", {"tools": "read"}, "not one string"),
        ("rewind", {"tools": "write"}, "not one string"),
        ("rewind", {"tools": [tool(lambda: "", name="stamp")]}, "has a Tool"),
        ("code_search", {"ignore": [Path("vendor")]}, "list of names"),
        ("skills", {"char_budget": 0}, "positive"),
        ("plan_mode", {"judge_timeout": -1}, "from 0 up"),
    ],
)
def test_wrong_option_is_refused(name, options, says):
    with pytest.raises(ConfigError, match=says):
        getattr(extensions, name)(**options)


@pytest.mark.parametrize("name", ["skills", "user_commands", "output_styles", "tool_folders"])
def test_list_in_place_of_folders_is_refused(name, tmp_path):
    with pytest.raises(ConfigError, match="each path as its own argument"):
        getattr(extensions, name)([tmp_path])
