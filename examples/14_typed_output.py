"""Get the answer as a validated object. If an answer is invalid, the model is asked again."""

import asyncio
from typing import Literal, assert_type

from pydantic import BaseModel

from qi_core import Runtime
from qi_core.extensions import coding
from qi_core.testing import Call, ScriptedModel


class Review(BaseModel):
    verdict: Literal["approve", "reject"]
    problems: list[str]


model = ScriptedModel(
    Call("ls"),
    '{"verdict": "maybe", "problems": []}',
    '{"verdict": "reject", "problems": ["There are no tests."]}',
    "null",
)


async def main() -> None:
    async with Runtime(model=model, extensions=[coding(tools=["ls", "read"])]) as runtime:
        result = await runtime.run("Review this project.", output=Review)
        assert_type(result.output, Review)
        print(result.output.verdict, result.output.problems)

        result_or_none = await runtime.run("And its docs, if any.", output=Review | None)
        print(assert_type(result_or_none.output, Review | None))


asyncio.run(main())
