"""A real Django project's tests pass. Each run has its own process, and its own database."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

DATABASE_SETTINGS = {
    "defaults": {},
    "persistent": {"CONN_MAX_AGE": 600, "ATOMIC_REQUESTS": True},
    "pool": {"OPTIONS": {"pool": True}},
}


@pytest.mark.parametrize("database", DATABASE_SETTINGS.values(), ids=DATABASE_SETTINGS)
def test_the_projects_own_tests_pass(database, postgres):
    env = {
        **os.environ,
        "SHOP_DSN": postgres,
        "SHOP_DATABASE": json.dumps(database),
        "SHOP_MANUAL": str(ROOT / "docs/django.md"),
    }
    env.pop("DJANGO_ALLOW_ASYNC_UNSAFE", None)
    command = [sys.executable, "-m", "django", "test", "shop.checks", "--settings=settings"]
    folder = ROOT / "tests/support/django_site"
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    print(done.stdout)
    # The runner ends by dropping its database, which fails if a connection is left open.
    assert (done.returncode, "Ran 0 tests" in done.stderr) == (0, False), done.stderr
