"""Running a shell command that the user configured, such as a hook or a tool.

The command gets its data as JSON on standard input, so no data is ever put into a command line.
"""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qi_core import Workspace
from qi_core._util import MB
from qi_core.errors import WorkspaceError

PROJECT_VARIABLE = "QI_PROJECT_DIR"
"""The environment variable that gives a hook or a server the project's folder."""

_MAX_OUTPUT_BYTES = 10 * MB


class ProgramResult(NamedTuple):
    """The exit code, standard output and standard error of a command."""

    code: int
    output: str
    errors: str


async def run_with_json(
    workspace: Workspace, command: str, folder: Path, payload: Mapping[str, Any], seconds: float
) -> ProgramResult:
    """Run a shell command in a folder, with the payload on its standard input.

    Raises:
        TimeoutError: The command ran for longer than `seconds`.
        WorkspaceError: The command could not start, or printed too much.
    """
    output, errors = bytearray(), bytearray()

    def collect(buffer: bytearray, data: bytes) -> None:
        buffer += data
        if len(buffer) > _MAX_OUTPUT_BYTES:
            raise WorkspaceError(f"It printed past the limit of {_MAX_OUTPUT_BYTES:,} bytes.")

    async with asyncio.timeout(seconds):
        code = await workspace.run(
            ["sh", "-c", 'cd "$1" || exit 127; exec sh -c "$2"', "sh", str(folder), command],
            input=json.dumps(payload, ensure_ascii=False).encode(errors="replace") + b"\n",
            output=lambda data: collect(output, data),
            errors=lambda data: collect(errors, data),
        )
    return ProgramResult(code, _decode(output), _decode(errors))


def _decode(data: bytearray) -> str:
    return data.decode("utf-8-sig", "replace").strip()
