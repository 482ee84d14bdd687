"""A conversation as typed messages, for a chat page, an API or another library.

    for message in await session.messages():
        for part in message.parts:
            match part:
                case TextPart(text=text):
                    print(f"{message.role}: {text}")
                case CallPart(name=name, arguments=arguments):
                    print(f"{name}({arguments})")

Messages and parts are frozen dataclasses, so FastAPI and pydantic can write and read them as JSON.
Later releases may add fields and types of parts.
"""

from qi_core.messages._openai import to_openai
from qi_core.messages._values import (
    AttachmentPart,
    CallPart,
    CutOff,
    Message,
    Part,
    ResultPart,
    Role,
    TextPart,
    ThinkingPart,
)

__all__ = [
    "AttachmentPart",
    "CallPart",
    "CutOff",
    "Message",
    "Part",
    "ResultPart",
    "Role",
    "TextPart",
    "ThinkingPart",
    "to_openai",
]
