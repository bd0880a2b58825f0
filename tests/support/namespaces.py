"""Runs commands as a container would, in namespaces of their own."""

import functools
import shlex
import shutil
import subprocess

import pytest

UNSHARE = "unshare", "--user", "--map-root-user"
_ALL = "--pid", "--ipc", "--mount", "--net", "--fork", "--kill-child", "--mount-proc"
_NO_CAPABILITIES = "setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"


@functools.cache
def are_allowed():
    if not all(map(shutil.which, ("unshare", "nsenter", "setpriv", "mount", "ip", "ss"))):
        return False
    trial = *UNSHARE, *_ALL, "ip", "link", "add", "type", "veth"
    return subprocess.run(trial, capture_output=True).returncode == 0


def skip_unless_allowed():
    if not are_allowed():
        pytest.skip("needs user namespaces, veth, util-linux and iproute2")


def contained(command, volume, mount_point):
    """It sees the folder `volume` only at `mount_point`, which is under /run."""
    steps = [
        ("mount", "-t", "tmpfs", "none", "/run"),
        ("mount", "-t", "tmpfs", "none", "/dev/shm"),
        ("mkdir", "-p", mount_point),
        ("mount", "--bind", str(volume), mount_point),
        ("mount", "-t", "tmpfs", "none", str(volume)),
        ("exec", *_NO_CAPABILITIES, *command),
    ]
    return [*UNSHARE, *_ALL, "sh", "-c", " && ".join(map(shlex.join, steps))]


def inside(pid, *command):
    """In the user and network namespaces of that process."""
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", "--net", *command]
