"""What several slash commands ask of their invocation."""

from qi_core import Session
from qi_core.commands import Invocation
from qi_core.errors import InvalidInput

NEW_SESSION = "This session is new. To ask about an earlier one, continue that."


def session_of(call: Invocation) -> Session:
    if call.session is None:
        raise InvalidInput("This command acts on a session. Run it in one.")
    return call.session


def if_new(call: Invocation) -> list[str]:
    """Return the notices of a command that shows a session's state."""
    return [NEW_SESSION] if call.session and not call.session.entries else []
