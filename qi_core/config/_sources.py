"""Where settings come from, and in which order: env files, settings files, variables and flags."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qi_core.config._files import parse_json
from qi_core.config._layers import Key, Layer, nest, variable_for
from qi_core.masking import Masker

_FLAGS_SOURCE = "settings="
"""What error messages call the top layer."""

_PROCESS_ONLY = ("QI_AGENT_HOME", "QI_CONFIG_DIR", "QI_DEFAULT_PROJECT_TRUST", "QI_ENV_FILE")
"""Variables that an env file cannot set, since they decide which files are read or trusted."""

EnvFiles = dict[Path, dict[str, str]]
"""The variables of each env file. A later file overrides an earlier one."""


class Sources:
    """The sources of one `Config`. The masker learns the keys in each variable that is used."""

    def __init__(
        self,
        cwd: Path,
        masker: Masker,
        flags: Mapping[str, Any],
        variables: Mapping[str, str],
        trial: Layer | None,
    ) -> None:
        self.host_variables = dict(variables)
        """The variables that the host passed with `variables=`."""
        self.process_variables = {**os.environ, **self.host_variables}
        """The process's variables with the host's over them, and nothing from an env file."""
        self.environ = self.process_variables
        """`process_variables`, over the variables of the env files."""
        self.files: list[Layer] = []
        """The user's settings.json, and then the project's."""
        self.flags = Layer(scope="flag", source=_FLAGS_SOURCE, folder=cwd, data=flags)
        self.known_keys: dict[Key, None] = {}
        """Each key that has been asked for, in order. Nothing else lists which keys exist."""
        self._cwd = cwd
        self._masker = masker
        self._trial = [trial] if trial else []
        self._env_file_of: dict[str, Path] = {}

    def use_env_files(self, files: EnvFiles) -> None:
        """Put the variables of these files under the process's, in place of any earlier files."""
        self._masker.learn(list(files.values()))  # including the values that are overridden
        self.environ = dict(self.process_variables)
        self._env_file_of = {}
        for file, variables in files.items():
            for name, value in variables.items():
                if name not in _PROCESS_ONLY and not self.process_variables.get(name):
                    self.environ[name] = value
                    self._env_file_of[name] = file

    def layers_for(self, keys: Iterable[Key]) -> list[Layer]:
        """Return the layers, lowest first, with one for each of the keys whose variable is set."""
        from_env_files: list[Layer] = []
        from_process: list[Layer] = []
        for key in keys:
            self.known_keys[key] = None
            name = variable_for(key)
            if text := self.environ.get(name):
                group = from_env_files if name in self._env_file_of else from_process
                group.append(self._variable_layer(key, name, text))
        return [*from_env_files, *self.files, *from_process, *self._trial, self.flags]

    def _variable_layer(self, key: Key, name: str, text: str) -> Layer:
        file = self._env_file_of.get(name)
        source = f"{name} in {file}" if file else f"The variable {name}"
        value = parse_json(text, source) if text.startswith(("[", "{")) else text
        data = nest(key, value)
        self._masker.learn(data)
        folder = file.parent if file else self._cwd
        return Layer(scope="variable", source=source, folder=folder, data=data)
