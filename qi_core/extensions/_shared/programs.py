"""Running a user's shell command, which gets JSON on standard input and never in its words."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qi_core import Workspace
from qi_core.errors import WorkspaceError

PROJECT_VARIABLE = "QI_PROJECT_DIR"
"""The variable that tells a hook or a server where the project is, wherever it starts."""

_OUTPUT_BYTES = 10_000_000


class ProgramResult(NamedTuple):
    code: int
    output: str
    errors: str


async def run_with_json(
    workspace: Workspace, command: str, folder: Path, payload: Mapping[str, Any], seconds: float
) -> ProgramResult:
    """Raises TimeoutError, or WorkspaceError if it cannot start or prints too much."""
    output, errors = bytearray(), bytearray()

    def keep(kept: bytearray, data: bytes) -> None:
        kept += data
        if len(kept) > _OUTPUT_BYTES:
            raise WorkspaceError(f"It printed past the limit of {_OUTPUT_BYTES:,} bytes.")

    async with asyncio.timeout(seconds):
        code = await workspace.run(
            ["sh", "-c", 'cd "$1" || exit 127; exec sh -c "$2"', "sh", str(folder), command],
            input=json.dumps(payload, ensure_ascii=False).encode(errors="replace") + b"\n",
            output=lambda data: keep(output, data),
            errors=lambda data: keep(errors, data),
        )
    return ProgramResult(
        code, *(it.decode("utf-8-sig", "replace").strip() for it in (output, errors))
    )
