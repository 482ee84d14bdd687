"""A throwaway PostgreSQL from the system's binaries, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

PASSWORD = "pa55-word-of-the-test"


def binaries():
    """Return the folder of initdb, which Debian keeps off the PATH."""
    debian = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
    if found := shutil.which("initdb", path=os.pathsep.join([*debian, os.environ["PATH"]])):
        return Path(found).parent
    reason = "PostgreSQL is not installed. Install it; most tests also take TEST_POSTGRES_DSN."
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Server:
    """A PostgreSQL server in a temporary folder, which runs inside a `with` block."""

    def __init__(self, *, fsync=False):
        self._binaries, self._fsync = binaries(), "on" if fsync else "off"
        # PostgreSQL will not run as root, and its user cannot enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="qi-postgres-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.dsn = f"postgresql://qi:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        options = "-A scram-sha-256 -U qi --pwfile=password -E UTF8 --locale=C --no-sync"
        self._run("initdb", *options.split())
        self.start()
        return self

    def __exit__(self, *error):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={self._fsync}"
        self._run("pg_ctl", "-l", "log", "-o", options, "start")

    @property
    def pid(self):
        return int((self._folder / "data" / "postmaster.pid").read_text().split()[0])

    def stop(self):
        """Stop the server at once, as a crash would."""
        self._run("pg_ctl", "-m", "immediate", "stop")

    def _run(self, program, *arguments):
        command = [self._binaries / program, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, user=self._user, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


def sql(dsn, statement):
    """Run SQL on a new connection, and return the rows, if it gives any."""
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def schema_in(dsn):
    """Make a schema, and yield a URL that has it as its search path and application name."""
    name = f"test_{os.urandom(6).hex()}"
    options = f"application_name={name}&options=-csearch_path%3D{name}"
    sql(dsn, f"CREATE SCHEMA {name}")
    try:
        yield f"{dsn}{'&' if '?' in dsn else '?'}{options}"
    finally:
        sql(dsn, f"DROP SCHEMA {name} CASCADE")
