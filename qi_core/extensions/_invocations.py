"""What several slash commands ask of their invocation."""

from qi_core import Session
from qi_core.commands import Invocation
from qi_core.errors import InvalidInput


def session_of(call: Invocation) -> Session:
    if call.session is None:
        raise InvalidInput("This command acts on a session. Run it in one.")
    return call.session
