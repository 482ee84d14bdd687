"""Every public name is a promise, so a change to them must be deliberate."""

import importlib.metadata
import subprocess
import sys
from types import ModuleType

import promises
import pytest
import surface

import qi_core


def test_promises_are_kept_and_all_are_pinned():
    pinned = promises.parse(promises.FILE.read_text())
    printed = subprocess.check_output([sys.executable, promises.__file__, "--print"], text=True)
    assert [*promises.breaks(pinned, promises.parse(printed))] == []
    assert promises.parse(printed) == pinned, "If these are meant to be promised, run nox -s api."


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("f: 0@a! b c\ng:", []),
        ("f: 0@a b", []),
        ("g:", ["f is gone"]),
        ("f: 0@a!", ["f has lost b"]),
        ("f: 0@a! b c!", ["f needs c!"]),
        ("f: async 0@a! b", ["f needs async"]),
        ("f: 0@c 1@a! b", ["f has lost 0@a!", "f needs 1@a!"]),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert [*promises.breaks(promises.parse("f: 0@a! b"), promises.parse(now))] == broken


def test_root_is_small_and_has_no_other_names():
    names = {k for k, v in vars(qi_core).items() if k[0] != "_" and not isinstance(v, ModuleType)}
    assert names == set(qi_core.__all__)
    assert len(names) <= 41


def test_every_type_in_a_public_signature_can_be_imported():
    assert [*surface.reached()] == []


def test_the_version_is_that_of_the_distribution():
    assert qi_core.__version__ == importlib.metadata.version("qi-core")


def test_importing_loads_nothing_heavy_and_leaves_the_process_alone():
    program = """
import logging, os, signal, sys, threading
def state():
    return (dict(os.environ), signal.getsignal(signal.SIGINT), threading.active_count(),
            list(logging.root.handlers))
before = state()
import qi_core.workers
import qi_core, qi_core.extensions, qi_core.models, qi_core.stores, qi_core.testing
qi_core.Runtime(model=qi_core.models.LiteLLM("anthropic/claude-sonnet-4-5"))
assert state() == before
heavy = "litellm aiohttp pydantic jsonschema psycopg sqlite3 jinja2 markdown_it multiprocessing"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
