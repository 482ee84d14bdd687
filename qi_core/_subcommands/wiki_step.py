"""The step of `qi init` that sets up the GitLab knowledge base."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from qi_core._load.options import without_none
from qi_core._util.json import Json
from qi_core.commands import Terminal
from qi_core.config import Config
from qi_core.errors import ConfigError, InvalidInput
from qi_core.extensions._gitlab import Settings, gitlab_kb
from qi_core.extensions._shared.http import url_origin


def ask(terminal: Terminal, config: Config, flags: Namespace, note: Callable[[str], None]) -> Json:
    """Return the new keys of `gitlabKb`. Only one who was asked for a model is asked for these."""
    known = config.read(Settings, "gitlabKb")
    new = without_none(url=flags.gitlab_url, token=flags.gitlab_token, prefix=flags.gitlab_prefix)
    if "url" in new:
        _check(known, new)
    if not (flags.yes or flags.model):
        with suppress(InvalidInput):  # piped answers may end before this step
            _interview(terminal, known, new)
    if not new:
        return {}
    _check(known, new)
    has_token = "token" in new or _token_serves(known, new)
    if known.token and not has_token:
        raise InvalidInput(
            "Nothing was saved, since the GitLab token that is set is for another host. Give a "
            "new one, or run: qi config --unset gitlabKb.token"
        )
    users = [
        it.read(Settings, "gitlabKb") for it in config.layers("gitlabKb") if it.scope == "user"
    ]
    here = url_origin(new.get("url") or known.url or "")
    if (
        flags.local
        and "token" in new
        and any(it.url and url_origin(it.url) != here for it in users)
    ):
        raise InvalidInput(
            "Nothing was saved, since the token would go beside another host in your own "
            "settings. Put QI_GITLAB_KB_URL and QI_GITLAB_KB_TOKEN in this project's environment."
        )
    if known.project and "url" in new:
        note(f"gitlabKb.project still chooses {known.project}. Unset it, for that of the URL.")
    note("Try the wiki with: qi -p /kb" if has_token else "Set QI_GITLAB_KB_TOKEN too.")
    return new


def _interview(terminal: Terminal, known: Settings, new: Json) -> None:
    def add(name: str, question: str) -> None:
        while name not in new and (text := terminal.ask(question, secret=name == "token").strip()):
            try:
                _check(known, {**new, name: text})
                new[name] = text
            except ConfigError as error:
                terminal.say(str(error))

    keep = "keep the one that is set"
    add("url", f"GitLab URL, for a knowledge base (Enter to {keep if known.url else 'skip'}):")
    if new:
        blank = keep if _token_serves(known, new) else "set it later"
        add("token", f"GitLab token (Enter to {blank}):")
        add("prefix", f"The wiki's folder for it [{known.prefix}]:")


def _check(known: Settings, new: Json) -> None:
    whole = {"url": known.url, "token": "any", **new}
    if not whole["url"]:
        raise InvalidInput("Nothing was saved, since --gitlab-url is needed.")
    gitlab_kb(**whole)


def _token_serves(known: Settings, new: Json) -> bool:
    hosts = {url_origin(it) for it in (known.url, new.get("url")) if it}
    return bool(known.token) and len(hosts) == 1
