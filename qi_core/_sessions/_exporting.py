"""The four exports."""

import asyncio

from qi_core._log import Log
from qi_core._sessions import _archive, _bundle, _document, _html, _markdown
from qi_core._sessions._info import describe
from qi_core.errors import InvalidInput


async def export(log: Log, format: str) -> str:
    if format in ("md", "html"):
        info = describe(log.header, log.tally.summary())
        blocks = await _document.body(log)
        if format == "md":
            return await asyncio.to_thread(_markdown.render, info, blocks)
        return await asyncio.to_thread(_html.render, info, blocks, await _document.images(log))
    if format == "json":
        info = describe(log.header, log.summary())
        return await asyncio.to_thread(_archive.to_json, await _bundle.pack(log), info.to_dict())
    if format == "jsonl":
        return await asyncio.to_thread(_archive.to_lines, await _bundle.pack(log))
    raise InvalidInput(f"{format!r:.40} is not a format. Use md, html, json or jsonl.")
