"""Checks request bodies against the types in the providers' SDKs. An unknown key is an error."""

import functools
import json
import types
import typing
from collections import abc

import typing_extensions


class Invalid(Exception):
    """A request that the provider would refuse."""


def check_anthropic(body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    _check(body, MessageCreateParamsStreaming, "body")


def check_responses(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    _check(body, ResponseCreateParamsStreaming, "body")


def check_chat(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    _check(body, CompletionCreateParamsStreaming, "body")


def check_gemini(body):
    import pydantic

    try:
        _gemini_request().model_validate_json(json.dumps(body))
    except pydantic.ValidationError as error:
        raise Invalid(str(error)) from None


@functools.cache
def _gemini_request():
    import pydantic
    from google.genai import types as genai

    class Request(pydantic.BaseModel, extra="forbid"):
        contents: list[genai.Content]
        systemInstruction: genai.Content | None = None
        tools: list[genai.Tool] = []
        toolConfig: genai.ToolConfig | None = None
        generationConfig: genai.GenerationConfig | None = None

    return Request


@functools.cache
def _fields(typed_dict):
    return typing_extensions.get_type_hints(typed_dict, include_extras=True)


def _check(value, kind, path):
    """Raise `Invalid` unless a value has a type.

    pydantic is not used, since it checks an `Iterable` only when read, and lets unknown keys pass.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        _check(value, arguments[0], path)
    elif origin in (typing.Union, types.UnionType):
        _check_union(value, arguments, path)
    elif typing_extensions.is_typeddict(kind):
        _check_object(value, _fields(kind), path)
    elif origin in (list, abc.Iterable, abc.Sequence) or "SequenceNotStr" in str(origin):
        _require(isinstance(value, list), f"{path} is not a list")
        for index, item in enumerate(value):
            _check(item, arguments[0], f"{path}.{index}")
    elif origin is typing.Literal:
        _require(value in arguments, f"{path} is {value!r}")
    elif kind is not object:
        expected = (int, float) if kind is float else origin or kind
        _require(isinstance(value, expected), f"{path} is not {kind}")


def _check_union(value, options, path):
    problems = []
    for option in options:
        try:
            return _check(value, option, path)
        except Invalid as problem:
            problems.append(str(problem))
    raise Invalid(" | ".join(dict.fromkeys(problems))[:2000])


def _check_object(value, fields, path):
    _require(isinstance(value, dict), f"{path} is not an object")
    _require(value.keys() <= fields.keys(), f"{path} has {value.keys() - fields.keys()}")
    for name, kind in fields.items():
        if name in value:
            _check(value[name], kind, f"{path}.{name}")
        else:
            _require(typing.get_origin(kind) is not typing.Required, f"{path} lacks {name}")


def _require(condition, problem):
    if not condition:
        raise Invalid(problem)
