"""Copies of exceptions that are safe to log, whichever handler formats them.

A handler may read an exception's arguments, notes and causes, and the variables and source lines
of its frames. A copy has the same class name, message and frames, with none of the keys.
"""

import functools
import linecache
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, TracebackType

from qi_core._util.redaction import Mask

_MAX_ERRORS = 100
_UNREADABLE = "(The text is left out, because it could not be read and masked.)"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def masked_copy(error: BaseException, mask: Mask) -> BaseException:
    """Return a copy of an exception and of its causes, with every text masked."""
    return _Copier(mask).copy(error)


class _Copier:
    def __init__(self, mask: Mask) -> None:
        self._mask = functools.cache(mask)
        self._copies: dict[int, BaseException] = {}

    def copy(self, error: BaseException) -> BaseException:
        if id(error) in self._copies:
            return self._copies[id(error)]
        copy = self._copies[id(error)] = self._with_masked_message(error)
        copy.__traceback__ = self._copy_traceback(error.__traceback__)
        if isinstance(notes := vars(error).get("__notes__"), list | tuple):
            copy.__notes__ = [self._text(note) for note in notes]
        if len(self._copies) < _MAX_ERRORS:
            if error.__cause__ is not None:
                copy.__cause__ = self.copy(error.__cause__)
            # A context may have been suppressed precisely because it quotes a key.
            elif error.__context__ is not None and not error.__suppress_context__:
                copy.__context__ = self.copy(error.__context__)
        return copy

    def _text(self, value: object) -> str:
        """Return a value as masked text that a terminal will not obey."""
        try:
            text = self._mask(str(value))
        except Exception:
            return _UNREADABLE
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)

    def _with_masked_message(self, error: BaseException) -> BaseException:
        if isinstance(error, BaseExceptionGroup):
            members = [self.copy(member) for member in error.exceptions[:_MAX_ERRORS]]
            return BaseExceptionGroup(self._text(error.message), members)
        kind, message = type(error), self._text(error)
        arguments = [part if type(part) is int else self._text(part) for part in error.args]
        # A constructor may take anything and do anything, so it is not called.
        for candidate in (arguments, [message]):
            with suppress(Exception):
                copy = kind.__new__(kind)
                copy.args = tuple(candidate)
                getattr(
                    copy, "__notes__", None
                )  # Formatting does this, and `__getattr__` may fail.
                if copy and str(copy) == message and repr(copy):  # `logging` skips a false one.
                    return copy
        # This class does not work without its attributes, so another class takes its name.
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        stand_in: type[Exception] = type(kind.__name__, (Exception,), names)
        return stand_in(message)

    def _copy_traceback(self, original: TracebackType | None) -> TracebackType | None:
        copy = None
        for frame, line in reversed([*traceback.walk_tb(original)]):
            line = line or 0
            file = frame.f_code.co_filename
            if self._shows_key(frame, line):
                file += " (source hidden)"  # so that no handler finds the line
            copy = TracebackType(copy, _frame_without_variables(frame, file, line), -1, line)
        return copy

    def _shows_key(self, frame: FrameType, line: int) -> bool:
        source = linecache.getline(frame.f_code.co_filename, line).strip()
        return self._text(source) != source


def _frame_without_variables(frame: FrameType, file: str, line: int) -> FrameType:
    """Return a frame that names the same place. An unstarted generator's frame has no caller."""

    def template() -> Iterator[None]:
        yield

    code = template.__code__.replace(
        co_filename=file,
        co_name=frame.f_code.co_name,
        co_qualname=frame.f_code.co_qualname,
        co_firstlineno=line,
    )
    empty: FrameType = FunctionType(code, {"__name__": frame.f_globals.get("__name__")})().gi_frame
    return empty
