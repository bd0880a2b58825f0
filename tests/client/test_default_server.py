"""A client with no address checks its server's user. The defaults here are the tests' own."""

import contextlib
import gc
import os
import pwd
import socket
import subprocess
import sys
import threading

import pytest
import trustme

from kvkeeper.client import Client, Step
from kvkeeper.client.transport import default_server, endpoint
from kvkeeper.ipc.hosts import split_address
from kvkeeper.ipc.users import kernel_names_tcp_owners
from kvkeeper.server.server import Server
from kvkeeper.server.settings import Settings
from kvkeeper.v1.errors import InvalidArgument, PermissionDenied, Unavailable
from tests.support.harness import Rig, attention, both_ways, config, eventually, new_request
from tests.support.wire import TIMEOUT

TOKEN = "0123456789abcdef"
STRANGER = pwd.getpwnam("nobody")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
needs_owners = pytest.mark.skipif(not kernel_names_tcp_owners(), reason="the kernel does not tell")

EAVESDROP = """
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(listener.getsockname()[1], flush=True)
print(len(listener.accept()[0].recv(4096)), flush=True)
input()
"""
INTRUDE = """
with socket.socket(socket.AF_UNIX) as relay:
    relay.connect("\\0" + sys.argv[1])
    print(len(relay.recv(4096)), flush=True)
"""


@contextlib.contextmanager
def stranger(code, argument):
    """Yields a function that reads the next number that another user's program prints."""
    start = f"import os, socket, sys, encodings.idna; os.setuid({STRANGER.pw_uid})"
    command = sys.executable, "-S", "-c", start + code, str(argument)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield lambda: int(process.stdout.readline())
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def make_default(monkeypatch, tmp_path_factory):
    """Returns a function that makes an address the default one."""

    def make(address):
        for module in default_server, endpoint:
            monkeypatch.setattr(module, "DEFAULT_ADDRESS", address)

    for name in [name for name in os.environ if name.startswith("KVKEEPER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        make(f"127.0.0.1:{reserved.getsockname()[1]}")
        yield make


@pytest.fixture
def serve(tmp_path_factory):
    def start(**settings):
        defaults = {"listen": "127.0.0.1:0", "socket_dir": tmp_path_factory.mktemp("s")}
        settings = Settings(device="cpu", metrics_listen="", **defaults | settings)
        server = stack.enter_context(Server(settings))
        server.start()
        return server

    with contextlib.ExitStack() as stack:
        yield start


@needs_owners
@both_ways
def test_this_users_server_is_used_wherever_its_folder_is(server, make_default, local):
    make_default(server.address)
    with Client() as client, Rig(client, config(attention()), local) as rig:
        assert (client.address, rig.scheduler.is_local) == (server.address, local)
        assert rig.run(new_request("a", 3, [1], attachment=bytes(1 << 20))).number == 1


@needs_owners
def test_a_server_that_is_not_there_is_named():
    with Client() as client, pytest.raises(Unavailable, match=f"{client.address}: .*refused"):
        client.list_caches()


@needs_owners
@needs_root
@pytest.mark.parametrize("token", [None, TOKEN])
def test_another_users_server_gets_no_byte(make_default, token):
    with stranger(EAVESDROP, 0) as read:
        make_default(f"127.0.0.1:{read()}")
        refusal = pytest.raises(PermissionDenied, match=f"belongs to user {STRANGER.pw_uid}")
        with Client(token=token) as client, refusal:
            client.create_cache("secret", config(attention()))
        assert read() == 0


@needs_owners
@needs_root
def test_a_port_that_changes_hands_is_checked_again(serve, make_default, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    server = serve(token_file=tmp_path / "token")
    make_default(server.address)
    with Client(token=TOKEN) as client:
        client.create_cache("c", config(attention()))
        server.close()
        with stranger(EAVESDROP, split_address(server.address)[1]) as read:
            read()
            with pytest.raises(PermissionDenied, match="nothing was sent"):
                call_twice(client)
            assert read() == 0


def call_twice(client):
    """gRPC may fail one call before it notices that its connection has gone."""
    with contextlib.suppress(Unavailable):
        client.list_caches()
    client.list_caches()


@needs_owners
@needs_root
@pytest.mark.parametrize("variable", ["KVKEEPER_SOCKET_GROUP", "KVKEEPER_ADDRESS"])
def test_another_users_server_can_be_named(make_default, monkeypatch, variable):
    with stranger(EAVESDROP, 0) as read:
        make_default(address := f"127.0.0.1:{read()}")
        monkeypatch.setenv(variable, address if "ADDRESS" in variable else str(STRANGER.pw_gid))
        with Client() as client, pytest.raises(Unavailable):  # It hangs up, being no server.
            client.list_caches()
        assert read() > 0


def test_an_unknown_group_is_named(monkeypatch):
    monkeypatch.setenv("KVKEEPER_SOCKET_GROUP", "no-such-group")
    with pytest.raises(InvalidArgument, match="KVKEEPER_SOCKET_GROUP: there is no group"):
        Client()


def test_with_tls_the_certificate_says_whose_the_server_is(serve, make_default, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "token").write_text(TOKEN)
    tls = {"tls_cert": tmp_path / "pem", "tls_key": tmp_path / "pem"}
    make_default(serve(token_file=tmp_path / "token", **tls).address)
    with Client(tls_ca=tmp_path / "ca", token=TOKEN, timeout=TIMEOUT) as client:
        assert client.list_caches().device == "cpu"


@needs_owners
@needs_root
def test_another_user_cannot_pass_for_this_one_through_the_relay(server, make_default):
    make_default(server.address)
    with Client() as client:
        with stranger(INTRUDE, client._endpoint._relay.address.partition(":")[2]) as read:
            assert read() == 0  # The server speaks first to whoever gets through.
        client.check_health()


@needs_owners
@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_the_relay_ends_with_its_client(server, make_default, is_closed):
    make_default(server.address)
    before = set(threading.enumerate())
    client = Client()
    client.list_caches()
    if is_closed:
        client.close()
    else:
        del client
        gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)


class TestWhereTheKernelNamesNoOwner:
    @pytest.fixture(autouse=True)
    def folder(self, make_default, monkeypatch):
        monkeypatch.setattr(default_server, "kernel_names_tcp_owners", lambda: False)
        return default_server.default_socket_folder()

    def test_the_default_folder_is_used_and_may_get_its_server_later(self, serve, folder):
        with Client() as client:
            serve(listen="", socket_dir=folder)
            with Rig(client, config(attention())) as rig:
                assert rig.run(Step()).number == 1

    def test_a_folder_that_others_can_write_to_is_refused(self, folder):
        folder.mkdir()
        folder.chmod(0o777)
        with pytest.raises(PermissionDenied, match="other users can write"):
            Client()

    @needs_root
    @pytest.mark.parametrize("theirs", ["link", "target"])
    def test_another_users_folder_or_link_is_refused(self, folder, tmp_path, theirs):
        folder.symlink_to(tmp_path)
        os.lchown(folder if theirs == "link" else tmp_path, STRANGER.pw_uid, -1)
        with pytest.raises(PermissionDenied, match=f"belongs to user {STRANGER.pw_uid}"):
            Client()
