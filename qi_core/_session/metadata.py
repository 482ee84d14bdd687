"""A session's metadata: the host's own keys and values, such as the id of the session's user."""

from collections.abc import Mapping
from typing import Any, NoReturn

from qi_core._session.entry_format import OWN_KEY
from qi_core._store import METADATA_KEY, Metadata, matches_metadata, metadata_of
from qi_core._util.text_and_json import Json, dumps, loads, valid_unicode
from qi_core.errors import InvalidInput, LimitExceeded

MAX_KEYS = 32
MAX_KEY_CHARS = 128
MAX_VALUE_CHARS = 1024


class ReadOnlyMetadata(dict[str, Any]):
    """Metadata that refuses changes. Unlike a mapping proxy, it can be pickled and made JSON."""

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "A session's metadata is read-only. Change it with sessions.set_metadata()."
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


NO_METADATA = ReadOnlyMetadata()


def read_metadata(header: Mapping[str, Any]) -> ReadOnlyMetadata:
    return ReadOnlyMetadata(metadata_of(header))


def with_metadata(header: Json, metadata: Metadata) -> Json:
    """Return a header that has this metadata in place of its own."""
    others = {key: value for key, value in header.items() if key != METADATA_KEY}
    return {**others, METADATA_KEY: dumps(metadata).decode()} if metadata else others


def metadata_update(header: Json, changes: Json) -> tuple[Json, Json]:
    """Return the update that merges changes into a header's metadata, and its `only_if`."""
    merged = {**metadata_of(header), **changes}
    metadata = check_metadata({key: value for key, value in merged.items() if value is not None})
    unchanged = {key: header.get(key) for key in (OWN_KEY, METADATA_KEY)}
    return {METADATA_KEY: None, **with_metadata({}, metadata)}, unchanged


def has_values(header: Json, values: Json) -> bool:
    """Return whether a header has each of these values, where None means that a key is absent."""
    return all(header.get(key) == value for key, value in values.items())


def within(scope: Metadata, metadata: Metadata | None) -> Json:
    """Check a caller's metadata, and add the keys to which `Sessions` is limited."""
    given = {} if metadata is None else check_metadata(metadata)
    check_keeps_scope(scope, given)
    return check_metadata({**scope, **given})


def filter_within(scope: Metadata, metadata: Metadata | None) -> Json:
    """Do as `within` does for a filter. That may not be empty, since it would match everyone."""
    if metadata is not None and not check_metadata(metadata):
        raise InvalidInput(
            'Empty metadata would match every session. Give some, such as {"user": "ann"}.'
        )
    return within(scope, metadata)


def check_keeps_scope(scope: Metadata, values: Json) -> None:
    """Raise InvalidInput if the values change or remove a key to which `Sessions` is limited."""
    if not matches_metadata(scope, {**scope, **values}):
        raise InvalidInput(
            f"These Sessions are limited to their own values for {', '.join(map(repr, scope))}. "
            "For other values, use Sessions(sessions.store)."
        )


def check_metadata(metadata: object, *, can_remove: bool = False) -> Json:
    """Return a plain copy of metadata or of a filter, or raise InvalidInput.

    With `can_remove`, a value may be None.
    """
    if not isinstance(metadata, Mapping):
        raise InvalidInput(
            f'The metadata is a {type(metadata).__name__}. Give a dict, such as {{"user": "ann"}}.'
        )
    checked = {}
    for key, value in metadata.items():
        _check_key(key)
        if value is not None or not can_remove:
            _check_value(key, value)
        # Through JSON and back, so that a member of an enum becomes its plain value.
        checked[loads(dumps(key))] = loads(dumps(value))
    if sum(value is not None for value in checked.values()) > MAX_KEYS:
        raise LimitExceeded(f"Metadata has a limit of {MAX_KEYS} keys. Use fewer.")
    return checked


def _check_key(key: object) -> None:
    if not isinstance(key, str) or not key:
        raise InvalidInput(f"{key!r:.60} is not a metadata key. Use a string that is not empty.")
    _check_text(key, f"The metadata key {key!r:.60}", MAX_KEY_CHARS)


def _check_value(key: str, value: object) -> None:
    subject = f"The metadata value for {key!r}"
    if value is None:
        raise InvalidInput(f"{subject} is None. Give a string, an int or a bool.")
    if isinstance(value, str):
        _check_text(value, subject, MAX_VALUE_CHARS)
    elif not isinstance(value, int):
        raise InvalidInput(
            f"{subject} is a {type(value).__name__}. Give a string, an int or a bool, "
            "such as str(value)."
        )
    elif not -(2**63) <= value < 2**63:
        raise LimitExceeded(f"{subject} does not fit in 64 bits. Give it as a string.")


def _check_text(text: str, subject: str, limit: int) -> None:
    if len(text) > limit:
        raise LimitExceeded(f"{subject} is past the limit of {limit:,} characters. Shorten it.")
    # A store would replace the surrogate, and so could give two users the same value.
    if valid_unicode(text) != text:
        raise InvalidInput(f"{subject} has a surrogate character. Give valid Unicode.")
