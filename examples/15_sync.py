"""No async and no event loop: for a script, a Django view or a notebook."""

from typing import assert_type

from qi_core import Runtime, TextDelta, sync
from qi_core.testing import ScriptedModel

with Runtime(model=ScriptedModel("[2, 3, 5]", "Seven comes next.")) as runtime:
    session = sync(runtime.sessions.new(title="Primes"))
    primes = runtime.run_sync("The first three primes?", session=session, output=list[int]).output
    assert_type(primes, list[int])
    print(primes)

    with runtime.stream_sync("And then?", session=session) as run:
        for event in run:
            if isinstance(event, TextDelta):
                print(event.text, end="")
    print()
