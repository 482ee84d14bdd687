"""Conversion of the client's prompts to the library's, and of tool calls to the protocol's."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from qi_cli import _plans
from qi_cli._protocols import ATTACHMENTS_ONLY, FILE_TOOLS, PATCH_TOOL, Target, absolute_path
from qi_core import Attachment, Prompt
from qi_core.chat import Block
from qi_core.errors import InvalidInput

_TOOL_KINDS: dict[str, schema.ToolKind] = {
    **dict.fromkeys(("read", "ls"), "read"),
    **dict.fromkeys(("find", "grep", "code_search"), "search"),
    **dict.fromkeys((*FILE_TOOLS, PATCH_TOOL), "edit"),
    **dict.fromkeys(("web_fetch", "web_search"), "fetch"),
    **dict.fromkeys(_plans.TOOLS, "switch_mode"),
    "bash": "execute",
}


def to_prompt(blocks: Sequence[Any]) -> Prompt:
    """Convert the content blocks of a request to a `Prompt`.

    A link to a file becomes an @mention, so the workspace and the policy decide what is read.
    """
    parts: list[str] = []
    attachments: list[Attachment] = []
    for block in blocks:
        if isinstance(block, schema.TextContentBlock):
            parts.append(block.text)
        elif isinstance(block, schema.ImageContentBlock):
            name = block.uri or f"#{len(attachments) + 1}"
            attachments.append(Attachment(name, _decode_base64(block.data)))
        elif isinstance(block, schema.ResourceContentBlock):
            parts.append(_as_mention(block.uri) or f"[{block.name}]({block.uri})")
        elif isinstance(block, schema.EmbeddedResourceContentBlock):
            parts.append(f"[{block.resource.uri}]")
            attachments.append(_as_attachment(block.resource))
        else:
            raise InvalidInput(f"A prompt cannot have {block.type} in it. Send text or an image.")
    text = ""
    for part in parts:
        if text and not text[-1].isspace() and not part[:1].isspace():
            text += " "
        text += part
    if attachments and not text.strip():
        text = ATTACHMENTS_ONLY
    return Prompt(text, attachments=attachments)


def _file_path(uri: str) -> str | None:
    return unquote(urlsplit(uri).path) if uri.startswith("file:") else None


def _as_mention(uri: str) -> str | None:
    """Return a link to a file, with any range of lines, as an @mention. Else return None."""
    path = _file_path(uri)
    if not path or '"' in path or os.path.isdir(path):
        return None
    lines = re.search(r"#L(\d+)(?:[:-]L?(\d+))?$", uri)
    return f'@"{path}"' + (f":{lines[1]}-{lines[2] or lines[1]}" if lines else "")


def _as_attachment(
    resource: schema.TextResourceContents | schema.BlobResourceContents,
) -> Attachment:
    if isinstance(resource, schema.TextResourceContents):
        return Attachment(resource.uri, resource.text, path=_file_path(resource.uri))
    data = _decode_base64(resource.blob)
    if (resource.mime_type or "").startswith(("image/", "application/pdf")):
        return Attachment(resource.uri, data, path=_file_path(resource.uri))
    return Attachment.from_bytes(resource.uri, data, path=_file_path(resource.uri))


def _decode_base64(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise InvalidInput("An image or a resource of the prompt is not in base64.") from None


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=text)


def code_fence(text: str) -> str:
    """Wrap plain text in a code fence, since clients render text as Markdown."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text.rstrip()}\n{fence}"


def plain_content(text: str) -> list[Any]:
    """Return the `content` of a tool call that shows plain text, such as the call's result."""
    return [_markdown_content(code_fence(text))] if text.strip() else []


def _markdown_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(type="content", content=text_block(text))


def _diff_content(path: str, old: str | None, new: str) -> schema.FileEditToolCallContent:
    return schema.FileEditToolCallContent(type="diff", path=path, old_text=old, new_text=new)


def _title_and_kind(block: Block) -> dict[str, Any]:
    return {
        "title": f"{block.title} {block.subject}".strip(),
        "kind": _TOOL_KINDS.get(block.title, "other"),
    }


def call_fields(root: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that describe a tool call, without the diff of `change_fields`."""
    block = Block.of_call(name, arguments)
    if name == _plans.SUBMIT:
        plan = _markdown_content(str(arguments.get("plan", "")))
        return {**_title_and_kind(block), "title": "The plan", "content": [plan]}
    # The title may be truncated, so the content has the command and the details in full.
    details = [block.command if block.command != block.subject else "", block.details]
    if name == PATCH_TOOL:
        details += block.diff
    locations = []
    if isinstance(path := arguments.get("path"), str):
        locations.append(schema.ToolCallLocation(path=absolute_path(root, path)))
    return {
        **_title_and_kind(block),
        "content": plain_content("\n".join(filter(None, details))),
        "locations": locations,
        "raw_input": dict(arguments),
    }


def change_fields(targets: Sequence[Target]) -> dict[str, Any]:
    """Return the fields that show what a call does to files."""
    paths = dict.fromkeys(target.path for target in targets)
    return {
        "content": [
            _diff_content(target.path, target.old_text, target.new_text) for target in targets
        ],
        "locations": [schema.ToolCallLocation(path=path) for path in paths],
    }


def stored_call_fields(root: str, block: Block) -> dict[str, Any]:
    """Return the fields that describe a stored tool call and its result."""
    content = plain_content(block.text)
    if block.title == PATCH_TOOL and not block.problem:
        content = plain_content("\n".join(block.diff))
    elif block.diff and not block.problem:
        old = "\n".join(line[1:] for line in block.diff if line[0] != "+")
        new = "\n".join(line[1:] for line in block.diff if line[0] != "-")
        content = [_diff_content(absolute_path(root, block.subject), old or None, new)]
    return {**_title_and_kind(block), "content": content}
