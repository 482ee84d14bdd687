"""One way to close every store, so that a program need not know which it has."""

from typing import Self


class Closing:
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close what the store has open, if anything. It can still be used afterwards."""
