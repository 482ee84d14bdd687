"""Splitting long lists into pages."""

import math
from collections.abc import Mapping
from urllib.parse import urlencode

import attrs
from starlette.requests import Request

from qi_core.errors import InvalidInput


@attrs.frozen
class Pager:
    """The current page of a list, and the links to the other pages."""

    number: int
    size: int
    total: int
    filters: Mapping[str, str]

    @classmethod
    def from_request(cls, request: Request, size: int, total: int, **filters: str) -> "Pager":
        """Return the page that a request asks for. A page past the end becomes the last one."""
        pager = cls(page_number(request), size, total, filters)
        return attrs.evolve(pager, number=min(pager.number, pager.last))

    @property
    def last(self) -> int:
        """The number of the last page."""
        return max(math.ceil(self.total / self.size), 1)

    @property
    def window(self) -> slice:
        """The part of the list that is on this page."""
        return slice((self.number - 1) * self.size, self.number * self.size)

    @property
    def filtered(self) -> bool:
        return any(self.filters.values())

    def query(self, number: int) -> str:
        """Return the query string of another page."""
        filters = {name: value for name, value in self.filters.items() if value}
        return urlencode({"page": number, **filters})


def page_number(request: Request) -> int:
    text = request.query_params.get("page", "1")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise InvalidInput("Give the page as a number, from 1 up.")
    return int(text)
