"""`qi init`: choose a provider and its models, with flags or by answering questions."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path

from qi_core._load.builder import RuntimeBuilder
from qi_core._load.model_files import model_files
from qi_core._load.options import without_none
from qi_core._load.presets import PRESETS
from qi_core._load.providers import Providers
from qi_core._load.trust import trust_notices
from qi_core._subcommands import wiki_step
from qi_core._subcommands.auth import check_name, save_key
from qi_core._subcommands.call import SubcommandCall
from qi_core._subcommands.endpoint import check_url, list_models
from qi_core._subcommands.refresh import add_models, refresh
from qi_core._util.json import Json, as_object
from qi_core.commands import Outcome, Table
from qi_core.config._files import edit_json, read_json, within
from qi_core.config._layers import lookup
from qi_core.errors import ConfigError, InvalidInput, ModelError
from qi_core.extensions._gitlab import PREFIX
from qi_core.extensions._shared.parser import Parser
from qi_core.models._catalog import KEY_VARIABLES
from qi_core.models._failures import check_key
from qi_core.models._routing import TRANSPORTS
from qi_core.models._tables import litellm_providers

_MOST_SHOWN = 40


def _parser() -> Parser:
    parser = Parser(prog="qi init", description="Set up a model. What no flag gives is asked for.")
    add = parser.add_argument
    add("-y", "--yes", action="store_true", help="ask nothing")
    add("-l", "--local", action="store_true", help="write the project's files; a key stays yours")
    add("--user", dest="local", action="store_false", help="write your own, as by default")
    add("--provider", "--preset", metavar="NAME", help="a preset, or any name with --base-url")
    add("--base-url", metavar="URL")
    add("--api", choices=TRANSPORTS, metavar="API", help=", ".join(TRANSPORTS))
    add("--api-key", metavar="KEY", help="saved in auth.json")
    add("--api-key-env", metavar="VARIABLE", help="where the key is to be read from")
    add("--model", metavar="ID")
    add("--summary-model", metavar="ID", help="the one that compacts long sessions")
    add("--reasoning", action="store_const", const=True)
    add("--no-reasoning", dest="reasoning", action="store_const", const=False)
    add("--context-window", type=int, metavar="N")
    add("--max-tokens", type=int, metavar="N")
    add("--env-file", metavar="FILE", help="a .env file to read at each start")
    add("--gitlab-url", metavar="URL", help="of a project or an instance, for the knowledge base")
    add("--gitlab-token", metavar="TOKEN", help="saved in your own settings.json")
    add("--gitlab-prefix", metavar="FOLDER", help=f"the wiki's folder for it ({PREFIX})")
    add("--no-check", action="store_true", help="do not ask the server for its models")
    add("--list-presets", action="store_true")
    add("--refresh", metavar="PROVIDER", help="add the models that its server lists; drop none")
    add("--refresh-all", action="store_true", help="likewise for all of models.json")
    return parser


def run(call: SubcommandCall) -> Outcome:
    options = call.parse(parser := _parser())
    if options.list_presets:
        data = {
            k: {"baseUrl": it.base_url, "variable": KEY_VARIABLES.get(k)}
            for k, it in PRESETS.items()
        }
        rows = [[name, *(value or "" for value in it.values())] for name, it in data.items()]
        return Outcome(table=Table(columns=["Preset", "Base URL", "Key"], rows=rows), data=data)
    if any(it is not None and it <= 0 for it in (options.context_window, options.max_tokens)):
        parser.error("a number of tokens must be positive")
    if options.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", options.api_key_env):
        parser.error("--api-key-env takes the name of a variable")
    if options.env_file and not os.path.isfile(Path(call.cwd, options.env_file)):
        parser.error(f"there is no file {options.env_file}")
    more = {"envFile": options.env_file} if options.env_file else {}
    if options.refresh or options.refresh_all:
        return refresh(call.builder(more), options.refresh)
    return _Wizard(call, call.builder(more), options).run()


class _Wizard:
    """It writes nothing until it has every answer."""

    def __init__(self, call: SubcommandCall, start: RuntimeBuilder, options: Namespace) -> None:
        self._call = call
        self._options = options
        self._config = start.config
        self._settings = start.settings
        self._providers = Providers(start.config, start.settings)
        self._files = [
            call.file_to_write(f"{it}.json", local=options.local) for it in ("models", "settings")
        ]
        self._notices: list[str] = []

    def run(self) -> Outcome:
        options = self._options
        provider = check_name(options.provider) if options.provider else self._ask_provider()
        url = (
            check_url(options.base_url) if options.base_url else self._providers.base_url(provider)
        )
        if not url and provider not in {"google", *litellm_providers()}:
            flag = f"{provider} is no known provider, and --base-url"
            url = self._ask("Base URL, such as http://localhost:8080/v1:", flag, None, check_url)
        inherited = not options.base_url and self._has_address(provider)
        key, new_key = self._key(provider)
        while (listed := self._listed(provider, url, key, new_key)) is None:
            key = new_key = self._typed_key("The key was refused. API key (Enter to give up):")
            if not key:
                raise ModelError("Nothing was saved. --no-check skips the check.")
            options.api_key_env = None
        if not (key or options.api_key_env) and provider in KEY_VARIABLES:
            remedy = f"Set {KEY_VARIABLES[provider]}, or run qi auth login {provider}."
            self._notices.append(f"A key is still needed. {remedy}")
        chosen = self._models(provider, listed)
        wiki = wiki_step.ask(self._call.terminal, self._config, options, self._notices.append)
        return self._save(provider, None if inherited else url, new_key, chosen, wiki)

    def _models(self, provider: str, listed: Mapping[str, int | None]) -> dict[str, int | None]:
        """Return the main model and then any other for summaries, each with its window."""
        options = self._options
        known = self._providers.configs.get(provider)
        usual = [it.id for it in known.models] if known else []
        usual += PRESETS[provider].windows if provider in PRESETS else []
        choices = [*dict.fromkeys([*(it for it in usual if not listed or it in listed), *listed])]
        if not (options.yes or options.model):
            for number, id in enumerate(choices[:_MOST_SHOWN], 1):
                self._call.terminal.say(f"{number:3}. {id}")
            if choices[_MOST_SHOWN:]:
                self._call.terminal.say(f"... and {len(choices) - _MOST_SHOWN:,} more, by name.")
        model = options.model or self._choose("Model", choices, next(iter(choices), None))
        summary = options.summary_model
        if not (summary or options.model):
            summary = self._choose("Model for summaries", choices, model)
        full = {f"{provider}/{it}": it for it in choices if f"{provider}/{it}" not in choices}
        chosen = {id: listed.get(id) for it in (model, summary) if it and (id := full.get(it, it))}
        unlisted = (id for id in chosen if listed and id not in listed)
        self._notices += [f"The server does not list {id}. Check its spelling." for id in unlisted]
        return chosen

    def _has_address(self, provider: str) -> bool:
        """Whether some models.json has one. A project's must not become the user's."""
        at = ("providers", provider, "baseUrl")
        having = [it for it in model_files(self._config) if lookup(it.data, at)]
        if having and having[-1].scope == "project" and not self._options.local:
            raise InvalidInput(f"The address of {provider} is the project's. Add -l or --base-url.")
        return bool(having)

    def _ask(
        self, question: str, flag: str, default: str | None, read: Callable[[str], str]
    ) -> str:
        """`read` raises at an answer that will not do, which is then asked again."""
        while True:
            answer = "" if self._options.yes else self._call.terminal.ask(question).strip()
            if not answer:
                if default:
                    return default
                raise InvalidInput(f"Nothing was saved, since {flag} is needed.")
            try:
                return read(answer)
            except (ConfigError, InvalidInput) as error:
                self._call.terminal.say(str(error))

    def _ask_provider(self) -> str:
        if not self._options.yes:
            names = ", ".join(["anthropic", "openai", "google", *PRESETS])
            self._call.terminal.say(f"Known providers: {names}. For another server, pick any name.")
        usual = "custom" if self._options.base_url else self._settings.default_provider
        return self._ask(
            f"Provider [{usual}]:" if usual else "Provider:", "--provider", usual, check_name
        )

    def _choose(self, what: str, choices: list[str], usual: str | None) -> str:
        def read(answer: str) -> str:
            numbered = {str(number): id for number, id in enumerate(choices, 1)}
            if answer.isdigit() and answer not in (*numbered, *choices):
                raise InvalidInput("Give a number from the list, or a name.")
            return numbered.get(answer, answer)

        return self._ask(f"{what} [{usual}]:" if usual else f"{what}:", "--model", usual, read)

    def _typed_key(self, question: str) -> str | None:
        return check_key(self._call.terminal.ask(question, secret=True).strip(), "your input")

    def _key(self, provider: str) -> tuple[str | None, str | None]:
        """Return the key to check with, and the same again if it is to be stored."""
        options, sources = self._options, self._providers.credentials.sources(provider)
        if options.api_key:
            return (key := check_key(options.api_key, "--api-key")), key
        if options.api_key_env:
            if not (key := self._config.environ.get(options.api_key_env)) and not options.no_check:
                raise ConfigError(
                    "The variable of --api-key-env is not set. Set it, or --no-check."
                )
            for source in (it for it in sources if it not in ("models.json", options.api_key_env)):
                self._notices.append(f"The key in {source} wins over that variable. Remove it.")
            return check_key(key, "--api-key-env"), None
        if not options.yes:
            blank = f"use the one in {sources[0]}" if sources else "use none"
            if key := self._typed_key(f"API key (Enter to {blank}):"):
                return key, key
        return self._providers.key(provider), None

    def _listed(
        self, provider: str, url: str | None, key: str | None, new_key: str | None
    ) -> Mapping[str, int | None] | None:
        """Return the server's models, or None if the user should try another key."""
        if self._options.no_check:
            return {}
        if (
            self._providers.is_redirected(provider)
            and not url
            and (new_key or self._options.api_key_env)
        ):
            # Nobody can tell whether that key is OpenAI's or the other server's.
            self._notices.append(
                "The key was not checked: turns go to OPENAI_BASE_URL, which never gets a key "
                "from your files. To use the key there, unset the variable and give --base-url."
            )
            return {}
        endpoint = self._providers.endpoint(provider, url=url, api=self._options.api, key=key)
        if endpoint is None:
            self._notices.append("This provider has no list of models, so it was not checked.")
            return {}
        try:
            return list_models(provider, endpoint)
        except ModelError as error:
            if not self._options.yes:
                self._call.terminal.say(str(error))
                if error.status == 401:
                    return None
                if self._call.terminal.ask("Go on anyway? [y/N]").strip().lower() in ("y", "yes"):
                    return {}
            cause = str(error) if self._options.yes else ""
            raise ModelError(f"{cause} Nothing was saved. --no-check skips this.".strip()) from None

    def _save(
        self,
        provider: str,
        url: str | None,
        key: str | None,
        chosen: Mapping[str, int | None],
        wiki: Json,
    ) -> Outcome:
        options, files, (model, *summary) = self._options, self._files, chosen
        for file in files:
            read_json(file)  # so that a broken one stops this before another is written
        private, users = [], self._config.user_folder
        if key:
            save_key(users / "auth.json", provider, key)
            private.append(users / "auth.json")
        if token := wiki.pop("token", None):
            with edit_json(users / "settings.json", private=True) as data:
                within(data, "gitlabKb")["token"] = token
            private.append(users / "settings.json")
        variable = options.api_key_env and f"${options.api_key_env}"
        with edit_json(files[0]) as data:
            entry = within(data, "providers", provider)
            entry |= without_none(baseUrl=url, api=options.api, apiKey=variable)
            add_models(entry, chosen)
            sizes = without_none(contextWindow=options.context_window, maxTokens=options.max_tokens)
            main = next(it for it in entry["models"] if it.get("id") == model)
            main |= sizes | without_none(reasoning=options.reasoning)
        with edit_json(files[1]) as data:
            # The reader takes one such prefix off.
            whole = f"{provider}/{model}" if model.startswith(f"{provider}/") else model
            data |= {"defaultProvider": provider, "defaultModel": whole}
            if summary:
                within(data, "compaction")["model"] = f"{provider}/{summary[0]}"
            elif options.summary_model or not (options.yes or options.model):  # the main one
                as_object(data.get("compaction")).pop("model", None)
            if options.env_file:
                path = os.path.abspath(Path(self._call.cwd, options.env_file))
                data["envFile"] = os.path.relpath(path, files[1].parent) if options.local else path
            if wiki:
                within(data, "gitlabKb").update(wiki)
        saved = [*map(str, dict.fromkeys([*files, *private]))]
        return Outcome(
            text=f"Saved {', '.join(saved)}.\nThe default model is {provider}/{model}.",
            notices=[*self._notices, *self._overruled(*(f"{provider}/{it}" for it in chosen))],
            data={"provider": provider, "model": model, "files": saved},
        )

    def _overruled(self, name: str, summary: str | None = None) -> list[str]:
        start = self._call.builder()
        now = Providers(start.config, start.settings).resolve_name(None, None)
        why = f"Here a variable or the project's settings still choose {now or 'no model'}."
        notices = trust_notices(start.config) or [why] * (now != name)
        if not summary and (earlier := start.settings.compaction.model) not in (None, name):
            notices.append(f"Summaries still go to {earlier}. See --summary-model.")
        return notices
