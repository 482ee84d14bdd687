"""Long lists, a page at a time."""

import math
from collections.abc import Mapping
from urllib.parse import urlencode

import attrs
from starlette.requests import Request

from qi_core.errors import InvalidInput


@attrs.frozen
class Pager:
    """Which page of a list is shown, and the way to the others."""

    number: int
    size: int
    total: int
    filters: Mapping[str, str]

    @classmethod
    def of(cls, request: Request, size: int, total: int, **filters: str) -> "Pager":
        """A page past the end is the last one."""
        pager = cls(page_number(request), size, total, filters)
        return attrs.evolve(pager, number=min(pager.number, pager.last))

    @property
    def last(self) -> int:
        return max(math.ceil(self.total / self.size), 1)

    @property
    def part(self) -> slice:
        return slice((self.number - 1) * self.size, self.number * self.size)

    @property
    def filtered(self) -> bool:
        return any(self.filters.values())

    def query(self, number: int) -> str:
        """Return the query string of another page."""
        given = {name: value for name, value in self.filters.items() if value}
        return urlencode({"page": number, **given})


def page_number(request: Request) -> int:
    given = request.query_params.get("page", "1")
    if not (given.isdecimal() and len(given) < 10 and int(given)):
        raise InvalidInput("Give the page as a number, from 1 up.")
    return int(given)
