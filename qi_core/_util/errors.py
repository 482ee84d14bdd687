"""What a session may store about an error.

The text of an error in a host's or a plugin's own code may hold a key that no masker knows, so a
session gets only the type of such an error.
"""

from qi_core._util.aio import describe_error
from qi_core.errors import QiError


def public_class_name(error: BaseException) -> str:
    """Return the name of an error's nearest class in `qi_core.errors`, or else of its own class."""
    public = (kind for kind in type(error).__mro__ if kind.__module__ == QiError.__module__)
    return next(public, type(error)).__name__


def message_hiding_cause(error: QiError, cause: BaseException, *, hint: str = "") -> str:
    """Return an error's message, with its quote of the cause replaced by the type and the hint."""
    return str(error).replace(describe_error(cause), type(cause).__name__ + hint)
