"""`entry.view` gives typed fields, whatever another program has written."""

import pytest

from qi_core import Budget, Runtime, Stop, entries, hookimpl, tool
from qi_core.entries import (
    CustomEntry,
    Decision,
    EntryView,
    ModelAnswer,
    ModelChange,
    Pause,
    Resumption,
    ToolOutcome,
    ToolStep,
    UserMessage,
    turn_status,
)
from qi_core.testing import Call, ScriptedModel

PAY = Call("pay", {"cents": [5]})


def pay(cents: list[int]) -> str:
    return "Paid."


def status_of(session):
    return turn_status(session.branch())


async def test_each_entry_of_an_approved_turn_has_its_view():
    runtime = Runtime(model=ScriptedModel(PAY, ""), tools=[tool(pay, approval=True)])
    session = (await runtime.run("Pay.")).session
    assert status_of(session) == "paused"
    await session.decide(session.pending[0].id, allow=True)
    await runtime.resume(session)

    views = [entry.view for entry in session.branch() if entry.type != "qi_core.tool_started"]
    assert [type(view) for view in views] == [
        *(ModelChange, UserMessage, ToolStep, Pause, Decision),
        *(Resumption, ToolOutcome, ModelAnswer),
    ]
    model, prompt, step, _, decision, _, outcome, answer = views
    assert (model.model, prompt.text, prompt.starts_turn) == ("test/scripted", "Pay.", True)
    assert step.calls[0].id == decision.call_id == outcome.call_id
    assert (outcome.name, outcome.text, outcome.failed) == ("pay", "Paid.", False)
    assert answer.text == ""  # the file has a placeholder
    assert status_of(session) == "completed"


async def test_a_view_cannot_change_the_session():
    runtime = Runtime(model=ScriptedModel(PAY, "Done."), tools=[tool(pay)])
    session = (await runtime.run("Pay.")).session
    async with session.hold() as append:
        await append("mine.state", {"items": [1]})
    [outcome] = [entry.view for entry in session.branch() if isinstance(entry.view, ToolOutcome)]
    custom = session.branch()[-1].view
    assert isinstance(custom, CustomEntry)

    outcome.arguments["cents"].append(6)
    custom.data["items"].append(2)
    with pytest.raises(TypeError):
        session.branch()[-2].view.tokens["prompt_tokens"] = 999
    with pytest.raises(AttributeError):
        outcome.text = "Not paid."
    assert (outcome.arguments, session.state("mine.state")) == ({"cents": [5]}, {"items": [1]})


class StopsEveryStep:
    @hookimpl
    def qi_check_step(self):
        return Stop("No.")


@pytest.mark.parametrize(
    ("options", "status"),
    [({"budget": Budget(steps=1)}, "limit"), ({"extensions": [StopsEveryStep()]}, "blocked")],
)
async def test_the_status_of_a_stored_turn_is_that_of_its_result(options, status):
    result = await Runtime(model=ScriptedModel(PAY), tools=[tool(pay)], **options).run("Pay.")
    assert result.status == status_of(result.session) == status


async def test_a_resumed_turn_is_unfinished_until_it_ends_again():
    seen = []
    model = ScriptedModel(PAY, lambda request: seen.append(status_of(session)) or "Done.")
    runtime = Runtime(model=model, tools=[tool(pay)])
    session = (await runtime.run("Pay.", budget=Budget(steps=1))).session
    await runtime.resume(session, budget=Budget(steps=2))
    assert (seen, status_of(session)) == (["unfinished"], "completed")


class AnyKey(dict):
    """A JSON object that has the same value under every key that it is not given."""

    def __init__(self, value, **fields):
        super().__init__(fields)
        self.value = value

    def get(self, key):
        return super().get(key, self.value)


@pytest.mark.parametrize("value", [None, 7, 1.5, True, "text", [], [None, {}], {"a": []}], ids=repr)
def test_a_field_of_any_type_can_be_read(value):
    classes = [getattr(entries, name) for name in entries.__all__]
    fields_read = 0
    for view_class in (found for found in classes if isinstance(found, type)):
        view = view_class(AnyKey(value))
        for name in dir(view_class):
            if isinstance(getattr(view_class, name), property):
                getattr(view, name)
                fields_read += 1
    assert fields_read > 100


async def test_an_entry_of_an_unknown_type_has_the_common_fields(tmp_path):
    lines = ['{"type":"session","version":2,"id":"s"}', '{"type":["odd"],"qi_core":7}']
    (tmp_path / "s.jsonl").write_text("\n".join(lines) + "\n")
    [entry] = (await Runtime().sessions.open_file(tmp_path / "s.jsonl")).entries
    assert (type(entry.view), entry.view.tokens, entry.view.blobs) == (EntryView, None, ())
