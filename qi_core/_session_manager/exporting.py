"""The four exports."""

import asyncio

from qi_core._session.log import Log
from qi_core._session_manager import archive, bundle, document, html, markdown
from qi_core._session_manager.info import describe
from qi_core.errors import InvalidInput


async def export(log: Log, format: str) -> str:
    if format in ("md", "html"):
        info = describe(log.header, log.totals.summary())
        blocks = await document.body(log)
        if format == "md":
            return await asyncio.to_thread(markdown.render, info, blocks)
        return await asyncio.to_thread(html.render, info, blocks, await document.images(log))
    if format == "json":
        info = describe(log.header, log.summary())
        return await asyncio.to_thread(archive.to_json, await bundle.pack(log), info.to_dict())
    if format == "jsonl":
        return await asyncio.to_thread(archive.to_lines, await bundle.pack(log))
    raise InvalidInput(f"{format!r:.40} is not a format. Use md, html, json or jsonl.")
