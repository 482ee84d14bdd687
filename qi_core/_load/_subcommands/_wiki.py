"""The step of `qi init` that sets up the GitLab knowledge base."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from qi_core._json import Json
from qi_core._load._options import given
from qi_core.commands import Terminal
from qi_core.config import Config
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._gitlab import Settings, gitlab_kb


def ask(terminal: Terminal, config: Config, flags: Namespace, note: Callable[[str], None]) -> Json:
    """Return the new keys of `gitlabKb`. Only one who was asked for a model is asked for these."""
    known = config.read(Settings, "gitlabKb")
    new = given(url=flags.gitlab_url, token=flags.gitlab_token, prefix=flags.gitlab_prefix)

    def check(values: Json) -> Json:
        whole = {"url": known.url, "token": "any", **values}
        if not whole["url"]:
            raise InvalidInput("Nothing was saved, since --gitlab-url is needed.")
        gitlab_kb(**whole)
        return values

    def add(name: str, question: str) -> None:
        with suppress(InvalidInput):  # piped answers may end before this step
            while name not in new and (text := terminal.ask(question, secret=name == "token")):
                try:
                    new.update(check({**new, name: text.strip()}))
                except ConfigError as error:
                    terminal.say(str(error))

    if new.get("url"):
        check(new)
    if not (flags.yes or flags.model):
        keep = "keep the one that is set"
        add("url", f"GitLab URL, for a knowledge base (Enter to {keep if known.url else 'skip'}):")
        if new:
            add("token", f"GitLab token (Enter to {keep if known.token else 'set it later'}):")
            add("prefix", f"The wiki's folder for it [{known.prefix}]:")
    if new:
        has_token = "token" in check(new) or known.token
        note("Try the wiki with: qi -p /kb" if has_token else "Set QI_GITLAB_KB_TOKEN too.")
    return new
