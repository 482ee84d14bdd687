"""What a job asks for, on its way through the queue."""

import base64
from collections.abc import Mapping
from typing import Any, TypedDict

import attrs

from qi_core._limits import Budget, Limits
from qi_core._messages import Attachment, Prompt, ThinkingLevel
from qi_core._runtime.options import TurnOptions, check_options
from qi_core._runtime.output import Output
from qi_core._util.text_and_json import Json, dumps, loads
from qi_core.errors import InvalidInput, LimitExceeded, StoreTooNew

_VERSION = 1


class JobOptions(TypedDict, total=False):
    model: str | None
    thinking: ThinkingLevel | None
    budget: Budget | None
    output_schema: Mapping[str, Any] | None
    context: Any


@attrs.frozen
class Order:
    prompt: Prompt | None
    """None asks for the rest of the last turn."""
    options: TurnOptions
    position: Json
    """Has `current`, if the session had been moved from its leaf."""

    @classmethod
    def read(cls, text: str) -> "Order":
        data = loads(base64.b64decode(text))
        if (version := data.get("version", 1)) > _VERSION:
            raise StoreTooNew(
                f"The job has version {version}, and this worker reads up to {_VERSION}. "
                "Upgrade qi_core on the workers, and submit it again."
            )
        prompt, options = data["prompt"], data["options"]
        if prompt:
            attachments = [*map(_attachment, prompt.pop("attachments"))]
            prompt = Prompt(**prompt, attachments=attachments)
        if options.get("budget"):
            options["budget"] = Budget(**options["budget"])
        return cls(prompt, options, data["position"])


def write(prompt: Prompt | None, options: JobOptions, position: Json, limits: Limits) -> str:
    """Check all that can be checked without a runtime, and return the text for the queue."""
    check_options(options, JobOptions)
    if not isinstance(options.get("model"), str | None):
        raise InvalidInput(
            "A job takes a model by name. An object belongs in the worker's Runtime."
        )
    output, budget = Output.from_options(None, options.get("output_schema")), options.get("budget")
    plain = {**options, "output_schema": output and output.schema}
    plain["budget"] = budget and attrs.asdict(budget)
    try:
        size = len(dumps(plain))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"A job's context= must be JSON: {error}.") from None
    _check_size(size, "context", "prompt_bytes", limits)
    fields = prompt and attrs.asdict(prompt, recurse=False)
    if prompt and fields:
        images = (it.content for it in prompt.attachments if isinstance(it.content, bytes))
        _check_size(sum(map(len, images)), "images", "prompt_image_bytes", limits)
        fields["attachments"] = [*map(_plain, prompt.attachments)]
        fields["tools"] = None if prompt.tools is None else [*prompt.tools]
    # jsonb refuses NUL, and psycopg takes minutes to escape megabytes of quotes in a job.
    order = {"version": _VERSION, "prompt": fields, "options": plain, "position": position}
    return base64.b64encode(dumps(order)).decode()


def _check_size(size: int, what: str, name: str, limits: Limits) -> None:
    if size > (limit := getattr(limits, name)):
        raise LimitExceeded(
            f"A job's {what} may have {limit:,} bytes (Limits.{name}). "
            "Put the rest in a file that the workers can read."
        )


def _plain(it: Attachment) -> Json:
    if isinstance(it.content, str):
        return {"name": it.name, "path": it.path, "text": it.content}
    return {"name": it.name, "path": it.path, "base64": base64.b64encode(it.content).decode()}


def _attachment(data: Json) -> Attachment:
    content = data["text"] if "text" in data else base64.b64decode(data["base64"])
    return Attachment(data["name"], content, path=data["path"])
