"""Notices a tool call that a model wrote as text, which local servers often let through."""

import re
from collections.abc import Collection

_MARKED = re.compile(
    r"(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=|<\|tool_call_begin\|>)(.{0,200})",
    re.DOTALL,
)
_BARE_JSON = re.compile(
    r'\s*(?:```\w*\s*)?\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([\w-]+)",\s*'
    r'"(?:arguments|parameters)":'
)


def notice_of_call_in(text: str, tools: Collection[str]) -> str | None:
    """Return a notice if an answer looks like a call to one of the tools."""
    found = _BARE_JSON.match(text) or _MARKED.search(text)
    names = re.findall(r"[\w-]+", found[1]) if found else []
    if name := next((name for name in names if name in tools), None):
        return (
            f"The model wrote a call to {name} as text, so nothing ran. Its server probably does "
            "not parse this model's tool calls: start llama.cpp with --jinja, start vLLM with "
            "--enable-auto-tool-choice and a --tool-call-parser, or use a model trained for tools."
        )
    return None
