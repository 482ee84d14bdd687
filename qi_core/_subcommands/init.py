"""`qi init`, which sets up a provider and its models, from flags or by asking questions."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path

from qi_core._load.builder import RuntimeBuilder
from qi_core._load.model_files import model_layers
from qi_core._load.options import without_none
from qi_core._load.presets import PRESETS
from qi_core._load.providers import missing_key_remedy
from qi_core._subcommands.auth import check_provider_name, save_key
from qi_core._subcommands.call import SubcommandCall
from qi_core._subcommands.gitlab_setup import ask_gitlab_settings
from qi_core._subcommands.server_models import add_models, check_url, list_models, refresh_models
from qi_core._util.text_and_json import Json, as_object
from qi_core.commands import Outcome, Table
from qi_core.config._files import edit_json, ensure_object, read_json
from qi_core.config._layers import lookup
from qi_core.errors import ConfigError, InvalidInput, ModelError
from qi_core.extensions._gitlab import PREFIX
from qi_core.extensions._shared.parser import Parser
from qi_core.models._catalog import KEY_VARIABLES
from qi_core.models._failures import check_key
from qi_core.models._routing import TRANSPORTS
from qi_core.models._tables import litellm_providers

_MAX_MODELS_SHOWN = 40

_Windows = Mapping[str, int | None]
"""The context window of each model, by id, or None where it is not known."""


def _parser() -> Parser:
    parser = Parser(
        prog="qi init", description="Set up a model. It asks for whatever the flags leave out."
    )
    add = parser.add_argument
    add("-y", "--yes", action="store_true", help="ask nothing")
    add(
        "-l",
        "--local",
        action="store_true",
        help="write the project's files; a key still goes in your own",
    )
    add(
        "--user",
        dest="local",
        action="store_false",
        help="write your own files, which is the default",
    )
    add("--provider", "--preset", metavar="NAME", help="a preset, or any name with --base-url")
    add("--base-url", metavar="URL")
    add("--api", choices=TRANSPORTS, metavar="API", help=", ".join(TRANSPORTS))
    add("--api-key", metavar="KEY", help="saved in auth.json")
    add("--api-key-env", metavar="VARIABLE", help="where the key is to be read from")
    add("--model", metavar="ID")
    add("--summary-model", metavar="ID", help="the model that compacts long sessions")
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
    add("--refresh-all", action="store_true", help="do that for every provider in models.json")
    return parser


def run(call: SubcommandCall) -> Outcome:
    parser = _parser()
    options = call.parse(parser)
    if options.list_presets:
        return _list_presets()
    for tokens in (options.context_window, options.max_tokens):
        if tokens is not None and tokens <= 0:
            parser.error("a number of tokens must be positive")
    if options.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", options.api_key_env):
        parser.error("--api-key-env takes the name of a variable")
    if options.env_file and not os.path.isfile(Path(call.cwd, options.env_file)):
        parser.error(f"there is no file {options.env_file}")
    builder = call.builder({"envFile": options.env_file} if options.env_file else {})
    if options.refresh or options.refresh_all:
        return refresh_models(builder, options.refresh)
    return _Wizard(call, builder, options).run()


def _list_presets() -> Outcome:
    data = {}
    rows = []
    for name, preset in PRESETS.items():
        variable = KEY_VARIABLES.get(name)
        data[name] = {"baseUrl": preset.base_url, "variable": variable}
        rows.append([name, preset.base_url, variable or ""])
    return Outcome(table=Table(columns=["Preset", "Base URL", "Key"], rows=rows), data=data)


class _Wizard:
    """One run of `qi init`. It writes no file until it has every answer."""

    def __init__(self, call: SubcommandCall, builder: RuntimeBuilder, options: Namespace) -> None:
        self._call = call
        self._terminal = call.terminal
        self._options = options
        self._config = builder.config
        self._settings = builder.settings
        self._providers = builder.configured_providers()
        self._models_file = call.file_to_write("models.json", local=options.local)
        self._settings_file = call.file_to_write("settings.json", local=options.local)
        self._notices: list[str] = []

    def run(self) -> Outcome:
        options = self._options
        provider = self._choose_provider()
        url = self._choose_url(provider)
        url_is_saved = not options.base_url and self._has_saved_url(provider)
        key, new_key = self._choose_key(provider)
        while (on_server := self._ask_server(provider, url, key, new_key)) is None:
            key = new_key = self._ask_key("The key was refused. API key (Enter to give up):")
            if not key:
                raise ModelError("Nothing was saved. --no-check skips the check.")
            options.api_key_env = None
        if not (key or options.api_key_env) and provider in KEY_VARIABLES:
            self._notices.append(f"A key is still needed. {missing_key_remedy(provider)}")
        models = self._choose_models(provider, on_server)
        gitlab = ask_gitlab_settings(self._terminal, self._config, options, self._notices.append)
        return self._save(provider, None if url_is_saved else url, new_key, models, gitlab)

    # Collecting the answers

    def _choose_provider(self) -> str:
        if self._options.provider:
            return check_provider_name(self._options.provider)
        if not self._options.yes:
            names = ", ".join(["anthropic", "openai", "google", *PRESETS])
            self._terminal.say(f"Known providers: {names}. For another server, pick any name.")
        default = "custom" if self._options.base_url else self._settings.default_provider
        return self._ask("Provider", "--provider", default, check_provider_name)

    def _choose_url(self, provider: str) -> str | None:
        """Return the provider's base URL, or None if the provider is known without one."""
        if self._options.base_url:
            return check_url(self._options.base_url)
        url = self._providers.base_url(provider)
        if url or provider in {"google", *litellm_providers()}:
            return url
        needed = f"{provider} is not a known provider, and so --base-url"
        return self._ask("Base URL, such as http://localhost:8080/v1", needed, None, check_url)

    def _has_saved_url(self, provider: str) -> bool:
        """Return whether a models.json has the provider's address.

        An address that only the project has is refused without -l, since the user's own files
        would then depend on it.
        """
        key = ("providers", provider, "baseUrl")
        layers = [layer for layer in model_layers(self._config) if lookup(layer.data, key)]
        if layers and layers[-1].scope == "project" and not self._options.local:
            raise InvalidInput(f"The address of {provider} is the project's. Add -l or --base-url.")
        return bool(layers)

    def _choose_key(self, provider: str) -> tuple[str | None, str | None]:
        """Return the key to try on the server, and the same key again if it is to be saved."""
        options = self._options
        sources = self._providers.credentials.key_sources(provider)
        if options.api_key:
            key = check_key(options.api_key, "--api-key")
            return key, key
        if options.api_key_env:
            key = self._config.environ.get(options.api_key_env)
            if not key and not options.no_check:
                raise ConfigError(
                    "The variable that --api-key-env names is not set. Set it, or add --no-check."
                )
            for source in sources:
                if source not in ("models.json", options.api_key_env):
                    self._notices.append(f"The key in {source} wins over that variable. Remove it.")
            return check_key(key, "--api-key-env"), None
        if not options.yes:
            if_blank = f"use the one in {sources[0]}" if sources else "use none"
            if key := self._ask_key(f"API key (Enter to {if_blank}):"):
                return key, key
        return self._providers.key(provider), None

    def _ask_server(
        self, provider: str, url: str | None, key: str | None, new_key: str | None
    ) -> _Windows | None:
        """Return the server's models, or None if the user should try another key.

        The result is empty if the server was not asked, or the user chose to continue without it.
        """
        options = self._options
        if options.no_check:
            return {}
        if self._providers.is_redirected(provider) and not url and (new_key or options.api_key_env):
            # There is no way to know whether that key is OpenAI's or the other server's.
            self._notices.append(
                "The key was not checked: turns go to OPENAI_BASE_URL, which never gets a key "
                "from your files. To use the key there, unset the variable and give --base-url."
            )
            return {}
        endpoint = self._providers.endpoint(provider, url=url, api=options.api, key=key)
        if endpoint is None:
            self._notices.append("This provider has no list of models, so it was not checked.")
            return {}
        try:
            return list_models(provider, endpoint)
        except ModelError as error:
            advice = "Nothing was saved. --no-check skips this."
            if options.yes:
                raise ModelError(f"{error} {advice}") from None
            self._terminal.say(str(error))
            if error.status == 401:
                return None
            if self._terminal.ask("Continue anyway? [y/N]").strip().lower() in ("y", "yes"):
                return {}
            raise ModelError(advice) from None

    def _choose_models(self, provider: str, on_server: _Windows) -> _Windows:
        """Return the main model, followed by the model for summaries if that is another one."""
        options = self._options
        choices = self._model_choices(provider, on_server)
        main, summary = options.model, options.summary_model
        if not main:
            if not options.yes:
                self._show_choices(choices)
            main = self._ask_model("Model", choices, choices[0] if choices else None)
            summary = summary or self._ask_model("Model for summaries", choices, main)

        chosen = {}
        for name in filter(None, (main, summary)):
            # The user may write provider/id, but an id may also really start like that.
            short_name = name.removeprefix(f"{provider}/")
            id = short_name if short_name in choices and name not in choices else name
            chosen[id] = on_server.get(id)
        for id in chosen:
            if on_server and id not in on_server:
                self._notices.append(f"The server does not list {id}. Check its spelling.")
        return chosen

    def _model_choices(self, provider: str, on_server: _Windows) -> list[str]:
        """Return the ids to choose from, with those of models.json and the preset first."""
        config = self._providers.configs.get(provider)
        preferred = [model.id for model in config.models] if config else []
        if provider in PRESETS:
            preferred += PRESETS[provider].windows
        if on_server:
            preferred = [id for id in preferred if id in on_server]
        return list(dict.fromkeys([*preferred, *on_server]))

    # Asking the user

    def _show_choices(self, choices: list[str]) -> None:
        for number, id in enumerate(choices[:_MAX_MODELS_SHOWN], 1):
            self._terminal.say(f"{number:3}. {id}")
        if len(choices) > _MAX_MODELS_SHOWN:
            self._terminal.say(f"... and {len(choices) - _MAX_MODELS_SHOWN:,} more, by name.")

    def _ask_model(self, label: str, choices: list[str], default: str | None) -> str:
        by_number = {str(number): id for number, id in enumerate(choices, 1)}

        def parse(answer: str) -> str:
            if answer.isdigit() and answer not in by_number and answer not in choices:
                raise InvalidInput("Give a number from the list, or a name.")
            return by_number.get(answer, answer)

        return self._ask(label, "--model", default, parse)

    def _ask_key(self, question: str) -> str | None:
        return check_key(self._terminal.ask(question, secret=True).strip(), "your input")

    def _ask(
        self, label: str, needed: str, default: str | None, parse: Callable[[str], str]
    ) -> str:
        """Ask until `parse` accepts the answer. A blank answer, or -y, chooses the default.

        If there is no default to choose, the error says that `needed` is needed.
        """
        question = f"{label} [{default}]:" if default else f"{label}:"
        while True:
            answer = "" if self._options.yes else self._terminal.ask(question).strip()
            if not answer:
                if default:
                    return default
                raise InvalidInput(f"Nothing was saved, since {needed} is needed.")
            try:
                return parse(answer)
            except (ConfigError, InvalidInput) as error:
                self._terminal.say(str(error))

    # Saving

    def _save(
        self, provider: str, url: str | None, key: str | None, models: _Windows, gitlab: Json
    ) -> Outcome:
        main, *others = models
        summary = others[0] if others else None
        files = [self._models_file, self._settings_file]
        for file in files:
            read_json(file)  # so that a broken file raises before any other is written
        files += self._save_secrets(provider, key, gitlab.pop("token", None))
        self._save_provider(provider, url, models, main)
        self._save_settings(provider, main, summary, gitlab)
        saved = [str(file) for file in dict.fromkeys(files)]
        return Outcome(
            text=f"Saved {', '.join(saved)}.\nThe default model is {provider}/{main}.",
            notices=[*self._notices, *self._override_notices(f"{provider}/{main}", summary)],
            data={"provider": provider, "model": main, "files": saved},
        )

    def _save_secrets(self, provider: str, key: str | None, gitlab_token: str | None) -> list[Path]:
        """Save the secrets in the user's own files, even with -l, and return those files."""
        files = []
        if key:
            file = self._config.user_folder / "auth.json"
            save_key(file, provider, key)
            files.append(file)
        if gitlab_token:
            file = self._config.user_folder / "settings.json"
            with edit_json(file, private=True) as data:
                ensure_object(data, "gitlabKb")["token"] = gitlab_token
            files.append(file)
        return files

    def _save_provider(self, provider: str, url: str | None, models: _Windows, main: str) -> None:
        options = self._options
        key_reference = options.api_key_env and f"${options.api_key_env}"
        with edit_json(self._models_file) as data:
            entry = ensure_object(data, "providers", provider)
            entry |= without_none(baseUrl=url, api=options.api, apiKey=key_reference)
            add_models(entry, models)
            main_entry = next(model for model in entry["models"] if model.get("id") == main)
            main_entry |= without_none(
                contextWindow=options.context_window,
                maxTokens=options.max_tokens,
                reasoning=options.reasoning,
            )

    def _save_settings(self, provider: str, main: str, summary: str | None, gitlab: Json) -> None:
        options = self._options
        with edit_json(self._settings_file) as data:
            data["defaultProvider"] = provider
            # `resolve_name` removes one `provider/`, so an id that starts with it needs another.
            data["defaultModel"] = f"{provider}/{main}" if main.startswith(f"{provider}/") else main
            was_asked = not (options.yes or options.model)
            if summary:
                ensure_object(data, "compaction")["model"] = f"{provider}/{summary}"
            elif options.summary_model or was_asked:  # the user chose the main model for summaries
                as_object(data.get("compaction")).pop("model", None)
            if options.env_file:
                path = os.path.abspath(Path(self._call.cwd, options.env_file))
                if options.local:
                    path = os.path.relpath(path, self._settings_file.parent)
                data["envFile"] = path
            if gitlab:
                ensure_object(data, "gitlabKb").update(gitlab)

    def _override_notices(self, main_name: str, summary: str | None) -> list[str]:
        """Read the settings again, and return notices about whatever overrides the new choices."""
        builder = self._call.builder()
        default = builder.configured_providers().resolve_name(None, None)
        notices = builder.trust_notices()
        if not notices and default != main_name:
            notices.append(
                f"Here a variable or the project's settings still choose {default or 'no model'}."
            )
        old_summary = builder.settings.compaction.model
        if not summary and old_summary not in (None, main_name):
            notices.append(f"Summaries still go to {old_summary}. See --summary-model.")
        return notices
