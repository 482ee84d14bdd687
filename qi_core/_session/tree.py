"""The shape of a session: where each entry hangs, whatever it holds."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from qi_core._session.views import EntryView, read_entry
from qi_core._util.json import Json, as_object, as_text


class Entry(Mapping[str, Any]):
    """One node of a session's tree. Item access reads its stored JSON, and cannot change it."""

    __slots__ = ("_data", "_id", "_parent_id")

    def __init__(self, data: Json, id: str, parent_id: str | None) -> None:
        self._data = data
        self._id = id
        self._parent_id = parent_id

    @property
    def id(self) -> str:
        """Unique in its session, and kept by a fork. If none is stored, its position gives one."""
        return self._id

    @property
    def parent_id(self) -> str | None:
        """The entry above this one. If the stored parent is lost, it is the entry before."""
        return self._parent_id

    @property
    def type(self) -> str:
        """What kind of entry it is, such as `message` or `tool`. Later releases may add kinds."""
        return as_text(self._data.get("type"))

    @property
    def view(self) -> EntryView:
        """The entry's fields with their types, as one of the classes in `qi_core.entries`."""
        return read_entry(self._data)

    @property
    def starts_turn(self) -> bool:
        """Whether this is a prompt of the user's. A plugin's, or steering, carries a turn on."""
        return starts_turn(self._data)

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._data[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return f"<Entry {self.id} {self.type}>"


def starts_turn(data: Json) -> bool:
    spoken = data.get("type") == "message" and data.get("role") == "user"
    return spoken and not (data.get("injected_by") or as_object(data.get("qi_core")).get("steers"))


def linked_data(entry: Entry) -> Json:
    """Return the entry's JSON with its place in the tree written out. Do not change it."""
    data = entry._data
    if data.get("id") == entry.id and data.get("parentId", "") == entry.parent_id:
        return data
    return {**data, "id": entry.id, "parentId": entry.parent_id}


def last_branch(entries: Sequence[Json]) -> Sequence[Json]:
    """Return the path from the root to the last entry. A plain chain needs no tree for that."""
    ids = [data.get("id") for data in entries]
    chained = [data.get("parentId") for data in entries[1:]] == ids[:-1]
    if chained and {*map(type, ids)} == {str} and len({*ids} - {""}) == len(ids):
        return entries
    tree = Tree(entries)
    return tree.branch_data(tree.leaf)


class Tree:
    """Entries in their stored order, each with a place that is the same on every read.

    It keeps columns, and makes an `Entry` only when one is asked for. With an object for each,
    half of the time to open a long session would go to the garbage collector.
    """

    def __init__(self, entries: Iterable[Json] = ()) -> None:
        self.data: list[Json] = []
        self._ids: list[str] = []
        self._parents: list[str | None] = []
        self._numbers: dict[str, int] = {}
        self.extend(entries)

    def extend(self, entries: Iterable[Json]) -> None:
        """Version 1 entries have neither id nor parent, and damage can take a parent away.

        Since a parent must be an earlier entry, no file can hold a cycle.
        """
        numbers, ids, parents, previous = self._numbers, self._ids, self._parents, self.leaf
        for number, data in enumerate(entries, len(ids)):
            id, parent = data.get("id"), data.get("parentId", previous)
            if type(id) is not str or not id or id in numbers:
                id = f"{number + 1:012x}"
                while id in numbers:
                    id += "0"
            if parent == previous or not (
                parent is None or (type(parent) is str and parent in numbers)
            ):
                parent = previous
            self.data.append(data)
            ids.append(id)
            parents.append(parent)
            numbers[id], previous = number, id

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries())

    def has(self, id: str) -> bool:
        return id in self._numbers

    def get(self, id: object) -> Entry | None:
        return self._entry(self._numbers[id]) if type(id) is str and self.has(id) else None

    @property
    def leaf(self) -> str | None:
        return self._ids[-1] if self._ids else None

    def entries(self) -> Sequence[Entry]:
        """Return those that there are by now."""
        return _Entries(self, range(len(self)))

    def after(self, id: str) -> list[Json]:
        """Return the entries that were stored after one, on whichever branch."""
        return self.data[self._numbers[id] + 1 :]

    def ancestors(self, id: str | None) -> Iterator[Entry]:
        """Yield an entry and those above it, nearest first."""
        return map(self._entry, self._upward(id))

    def branch(self, id: str | None) -> Sequence[Entry]:
        """Return the path from the root to an entry."""
        return _Entries(self, [*self._upward(id)][::-1])

    def branch_data(self, id: str | None) -> list[Json]:
        return [self.data[number] for number in self._upward(id)][::-1]

    def _upward(self, id: str | None) -> Iterator[int]:
        while id is not None:
            yield (number := self._numbers[id])
            id = self._parents[number]

    def _entry(self, number: int) -> Entry:
        return Entry(self.data[number], self._ids[number], self._parents[number])


class _Entries(Sequence[Entry]):
    """Some of a tree's entries. It reads and compares like a tuple of them."""

    def __init__(self, tree: Tree, numbers: Sequence[int]) -> None:
        self._tree = tree
        self._numbers = numbers

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        if isinstance(index, slice):
            return _Entries(self._tree, self._numbers[index])
        return self._tree._entry(self._numbers[index])

    def __iter__(self) -> Iterator[Entry]:
        return map(self._tree._entry, self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Entries | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))
