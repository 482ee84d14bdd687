"""Between the protocol's content and the library's: prompts one way, tool calls the other."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from qi_cli import _plans
from qi_cli._driven import ATTACHED, FILE_TOOLS, Target, absolute
from qi_core import Attachment, Prompt, Runtime
from qi_core.chat import Block
from qi_core.errors import InvalidInput

_KINDS: dict[str, schema.ToolKind] = {
    **dict.fromkeys(("read", "ls"), "read"),
    **dict.fromkeys(("find", "grep", "code_search"), "search"),
    **dict.fromkeys(FILE_TOOLS, "edit"),
    **dict.fromkeys(("web_fetch", "web_search"), "fetch"),
    **dict.fromkeys(_plans.TOOLS, "switch_mode"),
    "bash": "execute",
}


def prompt_of(blocks: Sequence[Any]) -> Prompt:
    """A link to a file becomes a mention, so the workspace and the policy decide what is read."""
    words, attachments = list[str](), list[Attachment]()
    for block in blocks:
        if isinstance(block, schema.TextContentBlock):
            words.append(block.text)
        elif isinstance(block, schema.ImageContentBlock):
            attachments.append(
                Attachment(block.uri or f"#{len(attachments) + 1}", _decoded(block.data))
            )
        elif isinstance(block, schema.ResourceContentBlock):
            words.append(_mention(block.uri) or f"[{block.name}]({block.uri})")
        elif isinstance(block, schema.EmbeddedResourceContentBlock):
            words.append(f"[{block.resource.uri}]")
            attachments.append(_embedded(block.resource))
        else:
            raise InvalidInput(f"A prompt cannot have {block.type} in it. Send text or an image.")
    text = ""
    for word in words:
        text += word if not text or text[-1].isspace() or word[:1].isspace() else f" {word}"
    return Prompt(text if text.strip() or not attachments else ATTACHED, attachments=attachments)


def _path(uri: str) -> str | None:
    return unquote(urlsplit(uri).path) if uri.startswith("file:") else None


def _mention(uri: str) -> str | None:
    if not (path := _path(uri)) or '"' in path or os.path.isdir(path):
        return None
    lines = re.search(r"#L(\d+)(?:[:-]L?(\d+))?$", uri)
    return f'@"{path}"' + (f":{lines[1]}-{lines[2] or lines[1]}" if lines else "")


def _embedded(resource: schema.TextResourceContents | schema.BlobResourceContents) -> Attachment:
    if isinstance(resource, schema.TextResourceContents):
        return Attachment(resource.uri, resource.text, path=_path(resource.uri))
    data = _decoded(resource.blob)
    if (resource.mime_type or "").startswith("image/"):
        return Attachment(resource.uri, data, path=_path(resource.uri))
    try:
        return Attachment(resource.uri, data.decode("utf-8-sig"), path=_path(resource.uri))
    except UnicodeDecodeError:
        raise InvalidInput(f"{resource.uri:.200} is neither text nor an image. Link it.") from None


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise InvalidInput("An image or a resource of the prompt is not in base64.") from None


def text(words: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=words)


def fenced(words: str) -> str:
    """Clients draw text as Markdown, which a tool's output is not."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", words))])
    return f"{fence}\n{words.rstrip()}\n{fence}"


def result(words: str) -> list[Any]:
    return [_content(fenced(words))] if words.strip() else []


def _content(words: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(type="content", content=text(words))


def _diff(path: str, old: str | None, new: str) -> schema.FileEditToolCallContent:
    return schema.FileEditToolCallContent(type="diff", path=path, old_text=old, new_text=new)


def _heading(block: Block) -> dict[str, Any]:
    return {
        "title": f"{block.title} {block.subject}".strip(),
        "kind": _KINDS.get(block.title, "other"),
    }


def call(root: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that describe a call, but for its change."""
    block, path = Block.of_call(name, arguments), arguments.get("path")
    if name == _plans.SUBMIT:
        plan = _content(str(arguments.get("plan", "")))
        return {**_heading(block), "title": "The plan", "content": [plan]}
    # A title may be cut short.
    whole = [block.command if block.command != block.subject else "", block.details]
    places = [absolute(root, path)] if isinstance(path, str) else []
    return {
        **_heading(block),
        "content": result("\n".join(filter(None, whole))),
        "locations": [schema.ToolCallLocation(path=it) for it in places],
        "raw_input": dict(arguments),
    }


def change(arguments: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Return the fields that show what a `write` or an `edit` does to its file."""
    old, new = (
        arguments.get("old_text", target.old),
        arguments.get("new_text", arguments.get("content")),
    )
    place = schema.ToolCallLocation(path=target.path)
    return {"content": [_diff(target.path, old, str(new))], "locations": [place]}


def past_call(runtime: Runtime, block: Block) -> dict[str, Any]:
    """Return the fields of one that is stored, with its result."""
    content = result(block.text)
    if block.diff and not block.problem:
        old, new = ("\n".join(it[1:] for it in block.diff if it[0] != sign) for sign in "+-")
        content = [_diff(absolute(runtime.workspace.root, block.subject), old or None, new)]
    return {
        **_heading(block),
        "content": content,
        "status": "failed" if block.problem else "completed",
    }
