"""The host's choice of tools by name."""

from collections.abc import Iterable, Mapping, Set


class Choice:
    def __init__(self, only: Iterable[str] | None, excluded: Iterable[str]) -> None:
        self._only = None if only is None else set(only)
        self._excluded = set(excluded)
        self.named = self._excluded.union(self._only or ())
        """Each must be a tool's name, or stand for one."""
        self.aliases: Mapping[str, str] = {}
        """What a name, in lower case, stands for if no tool has it."""
        self.settle({})

    def meanings(self, names: Set[str], known: Set[str]) -> dict[str, str]:
        """Return the tool that each name stands for, of the names that no tool has."""
        free = {k: it for k, it in self.aliases.items() if k not in known and it in known}
        return {name: free[name.lower()] for name in names - known if name.lower() in free}

    def settle(self, meant: Mapping[str, str]) -> None:
        """Take the tools that names have turned out to stand for."""
        self._dropped = {meant.get(it, it) for it in self._excluded} | self._excluded
        self.wanted = {meant.get(it, it) for it in self._only or ()} - self._dropped
        """Those asked for by name, which are on even if they are deferred."""

    def allows(self, name: str) -> bool:
        return name not in self._dropped and (self._only is None or name in self.wanted)
