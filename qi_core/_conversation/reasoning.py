"""Decides which signed reasoning may still go back to the model that wrote it.

A current Claude refuses its own reasoning once anything before it has changed. So each step
records a digest of its request as it was sent, and the step's reasoning goes back only after the
same system prompt, tools and messages. This runs after the `qi_request` hooks, which may change
any of those.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from qi_core._messages import CALL_SIGNATURES, SIGNED_FIELDS, THINKING_FIELDS, Request
from qi_core._util.text_and_json import Json, dumps

_Message = Mapping[str, Any]

_SIGNED = frozenset(SIGNED_FIELDS)
_CONTENT_FIELDS = ("content", "tool_calls", *THINKING_FIELDS, *SIGNED_FIELDS)


def signature_key(message: _Message) -> bytes:
    """Return what tells one reply's signed reasoning from any other's."""
    return hashlib.sha256(dumps([message.get(field) for field in SIGNED_FIELDS])).digest()


def is_signed(message: _Message) -> bool:
    return not _SIGNED.isdisjoint(message)


def without_reasoning(message: _Message, *, signed_calls: bool = True) -> Json:
    """Return a reply with no reasoning. Its calls stay signed only with `signed_calls`."""
    plain = _without(message, (*SIGNED_FIELDS, *THINKING_FIELDS))
    if not signed_calls and "tool_calls" in plain:
        plain["tool_calls"] = [_without(call, CALL_SIGNATURES) for call in plain["tool_calls"]]
    return plain


def without_rewritten(request: Request, originals: Sequence[_Message]) -> Request:
    """Drop the reasoning of each reply that a hook has rewritten.

    Its signature no longer holds, and the reasoning may repeat what the hook took out.
    """
    untouched = {id(message) for message in originals}
    replaced = [
        position
        for position, message in enumerate(request.messages)
        if is_signed(message) and id(message) not in untouched
    ]
    if not replaced:
        return request
    as_written = {_content(message) for message in originals if is_signed(message)}
    messages = [*request.messages]
    for position in replaced:
        if _content(messages[position]) not in as_written:
            messages[position] = without_reasoning(messages[position])
    return attrs.evolve(request, messages=messages)


def without_stale(request: Request, request_digests: Mapping[bytes, str]) -> tuple[Request, str]:
    """Drop the reasoning whose prefix has changed. Returns the request and its own digest.

    `request_digests` has the digest of the request that each reply answered, by `signature_key`.
    A reply that is missing there is sent as it is, and the provider decides.
    """
    prefix, messages = hashlib.sha256(dumps([*request.tools])), []
    for message in request.messages:
        if is_signed(message):
            digest = request_digests.get(signature_key(message))
            if digest not in (None, prefix.hexdigest()[:16]):
                message = without_reasoning(message)
        prefix.update(dumps(message))
        messages.append(message)
    return attrs.evolve(request, messages=messages), prefix.hexdigest()[:16]


def _content(message: _Message) -> bytes:
    return dumps([message.get(field) for field in _CONTENT_FIELDS])


def _without(fields: _Message, names: Sequence[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
