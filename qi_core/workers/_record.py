"""What a session and its inbox say of one job."""

from collections.abc import Sequence
from typing import Any

import attrs

from qi_core import errors
from qi_core._messages import TurnStatus, Usage
from qi_core._runtime.run import Result
from qi_core._session import entry_format
from qi_core._session.entry_format import JOB_END, QI_KEY, qi_fields
from qi_core._session.inbox import Inbox
from qi_core._session.log import Log
from qi_core._session.pending import first_stop_reason
from qi_core._session.session import Session
from qi_core._session.usage import BranchTotals
from qi_core._session.views import read_entry
from qi_core._util.text_and_json import Json, as_object, as_text
from qi_core.errors import QiError, SessionNotFound


class Record:
    """A job's entries run from the first that has its id to its `qi_core.job_end`."""

    def __init__(self, log: Log, id: str) -> None:
        self.log = log
        self.id = id
        self.inbox = Inbox(log)
        self._letters: list[Json] = []
        self._scanned = 0
        self._first: int | None = None
        self._last: int | None = None

    def span(self) -> range:
        """Return the places of its entries, as far as the log has been read."""
        entries = self.log.tree.data
        while self._last is None and self._scanned < len(entries):
            place, self._scanned = self._scanned, self._scanned + 1
            if qi_fields(entries[place]).get("job") == self.id:
                self._first = place if self._first is None else self._first
                self._last = place if entries[place].get("type") == JOB_END else None
        return range(0) if self._first is None else range(self._first, self._scanned)

    def entries(self) -> Sequence[Json]:
        return self.log.tree.data[(span := self.span()).start : span.stop]

    def end(self) -> Json | None:
        self.span()
        return None if self._last is None else self.log.tree.data[self._last]

    def is_superseded(self) -> bool:
        """Whether a prompt from outside the queue has come since it was cut short."""
        return any(read_entry(entry).starts_turn for entry in self.entries()[1:])

    def guards_stop(self) -> str | None:
        """Return the reason, if a guard has ended its turn and a resume would go past that."""
        return None if self.log.open_step().calls else first_stop_reason(self.entries())

    async def read_inbox(self) -> None:
        count = len(self._letters)
        try:
            news = await self.inbox.read(count)
        except SessionNotFound:  # nobody has written to it
            return
        self._letters += news[len(self._letters) - count :]  # another task may have read too

    def is_aborted(self) -> bool:
        return bool(self._letters_of(entry_format.ABORT))

    def unsent(self) -> dict[str, str]:
        """Return the steering messages that are not in the session, by the id of their letter."""
        if not (letters := self._letters_of(entry_format.STEER)):
            return {}
        sent = {as_text(qi_fields(data).get("steer")) for data in self.entries()}
        return {it["id"]: as_text(it.get("text")) for it in letters if it["id"] not in sent}

    def _letters_of(self, type: str) -> list[Json]:
        return [it for it in self._letters if (it.get("type"), it.get("job")) == (type, self.id)]

    def ended(self, result: Result[Any]) -> Json:
        """Return the entry that ends it so."""
        said = {"text": result.text, "output": result._output, "notices": [*result.notices]}
        return self._end(result.status, **said, used=attrs.asdict(result.usage))

    def dropped(self, status: TurnStatus, *notices: str) -> Json:
        """Likewise, for a job that ends while no run is going on."""
        used = BranchTotals.of(self.entries()).usage()
        return self._end(status, notices=[*notices], used=attrs.asdict(used))

    def failed(self, error: QiError) -> Json:
        kind = next(it for it in type(error).__mro__ if it.__module__ == errors.__name__)
        return self._end("failed", error=kind.__name__, message=str(error))

    def _end(self, status: str, **fields: Any) -> Json:
        return {"type": JOB_END, "status": status, **fields, QI_KEY: {"job": self.id}}

    def result(self, end: Json) -> Result[Any]:
        """Return what `ended` was given, or raise what `failed` was."""
        if end["status"] == "failed":
            name = end.get("error")
            is_plain = name in errors.__all__ and name != "RewindConflict"
            error = (getattr(errors, str(name)) if is_plain else QiError)(end.get("message"))
            error.session_id = self.log.id
            raise error
        used = as_object(end.get("used"))
        return Result(
            text=as_text(end.get("text")),
            status=end["status"],
            usage=Usage(**{key: used[key] for key in attrs.fields_dict(Usage) if key in used}),
            session=Session(self.log),
            notices=tuple(end.get("notices", ())),
            unsent=tuple(self.unsent().values()),
            output=end.get("output"),
        )
