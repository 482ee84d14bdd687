"""Every error that qi_core raises.

QiError
    ConfigError             a setting, model, tool or plugin is set up wrongly
    InvalidInput            a prompt, id or argument cannot be used
        LimitExceeded       ... because it is too large
        AlreadyDecided      ... because another decision on the call came first
    StoreError              a store failed, or refused
        StoreUnavailable    the database cannot be reached
        StoreTooNew         a later qi_core wrote the session, the database or the job
        SessionNotFound
        AmbiguousSession    a prefix matches several sessions
        SessionExists
        SessionBusy         another run holds the session
        Conflict            someone else appended first
    ModelError              the provider failed, after any retries
        AuthenticationFailed
        ContextOverflow
        RateLimited
    NoOutput                a turn has no output of the type that was asked for
    JobLost                 workers could not finish a job
    RewindConflict          files cannot be put back, so none was
    HookError               a plugin's hook failed
    ToolError               a tool reports a failure to the model
        WorkspaceError      a file or process operation failed
"""

from typing import Literal

__all__ = [
    "AlreadyDecided",
    "AmbiguousSession",
    "AuthenticationFailed",
    "ConfigError",
    "Conflict",
    "ContextOverflow",
    "HookError",
    "InvalidInput",
    "JobLost",
    "LimitExceeded",
    "ModelError",
    "NoOutput",
    "QiError",
    "RateLimited",
    "RewindConflict",
    "SessionBusy",
    "SessionExists",
    "SessionNotFound",
    "StoreError",
    "StoreTooNew",
    "StoreUnavailable",
    "ToolError",
    "WorkspaceError",
]


class QiError(Exception):
    """The base of all errors. Its message names the cause and is fit to show a user."""

    session_id: str | None = None
    """The stored session whose run this error ended, so that the caller can go on with it."""


class ConfigError(QiError):
    """A setting, model, tool or plugin is set up wrongly."""


class InvalidInput(QiError):
    """A prompt, id or argument cannot be used. Nothing was changed."""


class LimitExceeded(InvalidInput):
    """The input is larger than a limit, which the message names."""


class AlreadyDecided(InvalidInput):
    """The call has been allowed or denied before, and that stands."""


class StoreError(QiError):
    """A store failed or refused. What it had already acknowledged is still there."""


class StoreUnavailable(StoreError):
    """The database cannot be reached, or is too slow. A write may or may not have landed."""


class StoreTooNew(StoreError):
    """A later release wrote the session, the database or a queued job, so it is not used."""


class SessionNotFound(StoreError):
    """The store has no such session, or has it in the trash."""


class AmbiguousSession(StoreError):
    """A prefix matches several sessions, which the message lists."""


class SessionExists(StoreError):
    """The id is taken. A session is never overwritten."""


class SessionBusy(StoreError):
    """Another run, in this process or another, holds the session's lease."""


class Conflict(StoreError):
    """The session is not at the revision that the writer last saw."""


class ModelError(QiError):
    """A request to a model failed.

    A `Model` sets `retryable` if the same request may succeed later, and `retry_after`
    (seconds) if the provider said when. `status` is the HTTP status, if there was one.
    """

    refused: Literal["images", "reasoning"] | None = None
    """The part of the history that the provider refused. The turn goes on without that part."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class AuthenticationFailed(ModelError):
    """The provider refused the credentials."""


class ContextOverflow(ModelError):
    """The request does not fit the model's context window."""

    window: int | None = None
    """The size of that window, if the provider named it."""


class RateLimited(ModelError):
    """The provider asks for fewer requests, or the account's quota is spent."""


class NoOutput(QiError):
    """No answer fitted `output=` within `Limits.output_tries`, or the turn is unfinished."""


class JobLost(QiError):
    """Workers kept dying on a job, or it left the queue with no end. Its session is whole."""


class RewindConflict(QiError):
    """Some files cannot be put back as they were, so none was."""

    def __init__(self, conflicts: dict[str, str]) -> None:
        super().__init__(conflicts)
        self.conflicts = conflicts
        """The reason for each, by its path."""

    def __str__(self) -> str:
        lines = "".join(f"\n  {path}: {why}" for path, why in self.conflicts.items())
        return f"Nothing was undone, since these cannot be put back:{lines}"


class HookError(QiError):
    """A hook raised, timed out or returned the wrong thing. The message names it."""


class ToolError(QiError):
    """Raise this in a tool to give the model the message as an error result."""


class WorkspaceError(ToolError):
    """A workspace refused or failed a file or process operation."""
