"""What the host asks of a turn, beside its prompt."""

from collections.abc import Awaitable, Callable, Sequence

import attrs

from qi_core._hooks.specs import Deny
from qi_core._limits import Budget
from qi_core._runtime.output import Output
from qi_core._session.entry_format import qi_fields
from qi_core._util.json import Json

Verdict = bool | str | Deny | None
Approve = Callable[..., Verdict | Awaitable[Verdict]]


@attrs.frozen(kw_only=True)
class Terms:
    level_chosen: bool
    workspace_chosen: bool
    confinement: Sequence[str]
    approve: Approve | None
    budget: Budget | None
    output: Output | None
    model_fixed: bool = False
    """Whether the host gave the model as an object, which no name may replace."""
    model_given: str | None = None
    """What the session records of a model that the host gave to this run."""
    has_context: bool | None = None
    """Whether the run has a context. None means that the option was left out."""
    waits: bool | None = None
    """Whether the turn lasts as long as its subagents work."""
    model: str | None = None
    tools: Sequence[str] | None = None
    """These two are the prompt's own."""
    errand: str | None = None
    """The id of its job, if it was submitted to workers."""

    def stored(self) -> Json:
        """Return the part that must outlive this process, for the entry that starts the run."""
        terms = {
            "budget": self.budget and attrs.asdict(self.budget),
            "output": self.output and self.output.schema,
            "confinement": self.confinement or None,
            "context": self.has_context,
            "wait_for_subagents": self.waits,
            "job": self.errand,
            "turn_model": self.model,
            "turn_tools": None if self.tools is None else [*self.tools],
        }
        return {key: value for key, value in terms.items() if value is not None}

    def continuing(self, entries: Sequence[Json]) -> "Terms":
        """Fill in what is not given from what the turn was given before."""
        budget, schema, waits = None, None, None
        for stored in map(qi_fields, entries):
            waits = stored.get("wait_for_subagents", waits)
            if isinstance(limits := stored.get("budget"), dict):
                known = {key: limits.get(key) for key in attrs.fields_dict(Budget)}
                budget = overlay(budget, Budget(**known))
            if isinstance(stored.get("output"), dict):
                schema = stored["output"]
        output = self.output or Output.given(None, schema)
        waits = waits if self.waits is None else self.waits
        return attrs.evolve(self, budget=overlay(budget, self.budget), output=output, waits=waits)


def overlay(base: Budget | None, budget: Budget | None) -> Budget | None:
    """Field by field, so that setting a time does not lift a cap on cost."""
    if not (base and budget):
        return base or budget
    return attrs.evolve(base, **attrs.asdict(budget, filter=lambda _, value: value is not None))
