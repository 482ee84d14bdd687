"""Ask a real model about the current folder. Needs ANTHROPIC_API_KEY."""

import asyncio

from qi_core import Runtime
from qi_core.extensions import coding


async def main() -> None:
    reader = coding(tools=["read", "ls", "find", "grep"])
    async with Runtime(model="anthropic/claude-sonnet-5-6", extensions=[reader]) as runtime:
        result = await runtime.run("What does this project do?")
    print(result.text)


asyncio.run(main())
