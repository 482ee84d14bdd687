"""A runtime's options, and naming the slips in them for programs that run no type checker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

from qi_core._limits import Budget, Compaction, Limits, Retry
from qi_core._messages import Attachment, Prompt, ThinkingLevel, check_thinking
from qi_core._protocols import Model, Workspace
from qi_core._runtime.terms import Approve
from qi_core._session.session import Session
from qi_core.errors import ConfigError, InvalidInput, LimitExceeded


class WorkspaceOptions(TypedDict, total=False):
    workspace: Workspace | None
    context: Any


class SummaryOptions(WorkspaceOptions, total=False):
    model: Model | str | None


class SubagentOptions(SummaryOptions, total=False):
    budget: Budget | None
    approve: Approve | None


class TurnOptions(SubagentOptions, total=False):
    thinking: ThinkingLevel | None
    output_schema: Mapping[str, Any] | None
    wait_for_subagents: bool


class RunOptions(TurnOptions, total=False):
    session: Session | None


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


_EXPECTED: Mapping[str, tuple[Callable[[object], bool], str]] = {
    "model": (lambda it: isinstance(it, str) or hasattr(it, "stream"), "a Model or provider/name"),
    "instructions": (lambda it: isinstance(it, str), "a string"),
    "tools": (_is_list, "a list of tools"),
    "only_tools": (_is_list, "a list of names"),
    "exclude_tools": (_is_list, "a list of names"),
    "defer_tools": (_is_list, "a list of names"),
    "extensions": (_is_list, "a list of plugins"),
    "store": (lambda it: hasattr(it, "lease"), "a store, such as JsonlStore(folder)"),
    "workspace": (lambda it: hasattr(it, "run"), "a Workspace, such as LocalWorkspace(folder)"),
    "retry": (lambda it: isinstance(it, Retry), "a Retry, such as Retry(max_retries=3)"),
    "limits": (lambda it: isinstance(it, Limits), "a Limits"),
    "budget": (lambda it: isinstance(it, Budget), "a Budget, such as Budget(steps=20)"),
    "approve": (callable, "a function of the pending call"),
    "output_schema": (lambda it: isinstance(it, Mapping), "a JSON schema, as a dict"),
    "compaction": (lambda it: isinstance(it, Compaction), "a Compaction"),
    "keepalive": (
        lambda it: isinstance(it, int | float) and it > 0,
        "a positive number of seconds",
    ),
    "thinking_budgets": (lambda it: isinstance(it, Mapping), "numbers of tokens by level"),
    "model_thinking": (lambda it: isinstance(it, Mapping), "levels by the name of a model"),
}


def check_types(**arguments: object) -> None:
    """Raise ConfigError for the first argument of the wrong kind. None passes."""
    for name, value in arguments.items():
        accepts, expected = _EXPECTED[name]
        if value is not None and not accepts(value):
            raise ConfigError(f"{name}= takes {expected}, not {_shown(value)}.")


def _shown(value: object) -> str:
    return str(value) if type(value) in (int, float) else type(value).__name__


def check_options(options: Mapping[str, Any], allowed: type) -> None:
    """Check keyword arguments against the TypedDict that lists them."""
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if options.get("session") is not None:
        check_session(options["session"])
    check_types(**{name: value for name, value in options.items() if name in _EXPECTED})
    check_thinking(options.get("thinking"))


def check_session(session: object) -> Session:
    if not isinstance(session, Session):
        raise InvalidInput("session= takes a Session. Get one with `await sessions.open(id)`.")
    return session


def check_prompt(given: object, limits: Limits) -> Prompt:
    prompt = given if isinstance(given, Prompt) else Prompt(cast(str, given))
    text = prompt.text
    if not isinstance(text, str):
        raise InvalidInput(f"The prompt is a {type(text).__name__}. Give it as one string.")
    if not text.strip():
        raise InvalidInput("The prompt is empty. Give the model some text.")
    if isinstance(prompt.tools, str):
        raise InvalidInput("A Prompt's tools= takes a list of names, not one string.")
    attached = prompt.attachments
    if not (isinstance(attached, Sequence) and all(isinstance(it, Attachment) for it in attached)):
        raise InvalidInput("A Prompt's attachments= takes a list of Attachment(name, content).")
    texts = [text, *(it.content for it in attached if isinstance(it.content, str))]
    limit = limits.prompt_bytes
    if sum(len(it[: limit + 1].encode(errors="replace")) for it in texts) > limit:
        raise LimitExceeded(
            f"The prompt is past the limit of {limit:,} bytes (Limits.prompt_bytes). "
            "Put the text in a file, and name the file."
        )
    return prompt
