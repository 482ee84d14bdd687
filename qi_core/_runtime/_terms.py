"""What the host asks of a turn, beside its prompt."""

from collections.abc import Awaitable, Callable, Sequence

import attrs

from qi_core._entries import ours
from qi_core._hooks import Deny
from qi_core._json import Json
from qi_core._limits import Budget
from qi_core._runtime._output import Output

Verdict = bool | str | Deny | None
Approve = Callable[..., Verdict | Awaitable[Verdict]]


@attrs.frozen(kw_only=True)
class Terms:
    level_chosen: bool
    approve: Approve | None
    budget: Budget | None
    output: Output | None

    def stored(self) -> Json:
        """Return the part that must outlive this process, for the entry that starts the run."""
        budget = {"budget": attrs.asdict(self.budget)} if self.budget else {}
        return {**budget, "output": self.output.schema} if self.output else budget

    def continuing(self, entries: Sequence[Json]) -> "Terms":
        """Fill in what is not given from what the turn was last given."""
        found = {
            key: value
            for data in entries
            for key in ("budget", "output")
            if isinstance(value := ours(data).get(key), dict)
        }
        budget, output = self.budget, self.output
        if not budget and "budget" in found:
            budget = Budget(**{key: found["budget"].get(key) for key in attrs.fields_dict(Budget)})
        if not output and "output" in found:
            output = Output(found["output"])
        return attrs.evolve(self, budget=budget, output=output)
