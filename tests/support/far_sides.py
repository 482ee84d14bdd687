"""Places for a `CommandWorkspace` to lead to: an sshd on loopback, and small sets of programs."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import need, wait_until

POSIX_UTILITIES = (
    "cat chmod cp dd env find grep head ln ls mkdir mkfifo mv printf rm rmdir sleep touch true wc"
)


def only_programs(folder, programs):
    """Return a prefix that leads to a PATH with only these programs, given by name and path."""
    folder.mkdir()
    for name, path in programs.items():
        (folder / name).symlink_to(path)
    return ["env", f"PATH={folder}"]


def only_busybox(folder):
    busybox = need("busybox")
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    return only_programs(folder, dict.fromkeys(applets, busybox))


def only_posix(folder, shell):
    programs = {name: need(name) for name in POSIX_UTILITIES.split()}
    return only_programs(folder, {**programs, "sh": need(shell)})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def sshd():
    """Run an sshd with keys and settings of its own, and yield the prefix that logs in to it.

    Logging in prints a banner and a greeting on each stream. Logins share one connection.
    """
    ssh, keygen = need("ssh"), need("ssh-keygen")
    server = shutil.which("sshd") or need("/usr/sbin/sshd")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Without it, sshd does not start as root.
    # The path of a socket must be short, which those in pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="qi-ssh-") as name:
        folder, port = Path(name), free_port()
        for key in ("host", "client"):
            subprocess.run([keygen, "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "banner").write_text("Authorised use only.\n")
        host_key = (folder / "host.pub").read_text()
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}")
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/client.pub
            AuthenticationMethods publickey
            PidFile {folder}/pid
            Banner {folder}/banner
            StrictModes no
            PermitUserRC no
            SetEnv HOME={folder} FAR_SIDE=yes
            ForceCommand printf Welcome; echo No mail. >&2; eval "exec $SSH_ORIGINAL_COMMAND"
        """)
        (folder / "config").write_text(f"""
            HostName 127.0.0.1
            Port {port}
            User {getpass.getuser()}
            IdentityFile {folder}/client
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {folder}/known_hosts
            GlobalKnownHostsFile /dev/null
            BatchMode yes
            ControlMaster auto
            ControlPath {folder}/socket
            ControlPersist 60
        """)
        prefix = [ssh, "-F", str(folder / "config"), "127.0.0.1"]
        log = folder / "log"
        with subprocess.Popen([server, "-D", "-f", folder / "sshd_config", "-E", log]) as process:
            try:
                wait_until(lambda: (folder / "pid").exists() or process.poll() is not None)
                assert process.poll() is None, log.read_text()
                yield prefix
            finally:
                subprocess.run([*prefix, "-O", "exit"], capture_output=True)
                process.terminate()
