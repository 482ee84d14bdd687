"""Asking the user a question."""

from typing import Annotated

from annotated_types import MinLen

from qi_core import Ask, Context, tool


@tool(read_only=True, concurrent=False, approval=lambda given: Ask(question=given["question"]))
async def clarify(ctx: Context, question: Annotated[str, MinLen(1)]) -> str | None:
    """Ask the user one question, only if you cannot sensibly go on without the answer."""
    return ctx.answer
