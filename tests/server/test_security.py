"""Who gets in, and who does not."""

import contextlib
import json
import logging
import os
import secrets
import socket
import stat
import subprocess
import sys

import pytest
import trustme

from kvkeeper.client import Client
from kvkeeper.demo import server_process
from kvkeeper.ipc.users import kernel_names_tcp_owners, tcp_owner
from kvkeeper.server.auth import access
from kvkeeper.server.server import Server
from kvkeeper.server.settings import Settings
from kvkeeper.v1 import errors
from kvkeeper.v1.cache_pb2 import AttachWorkerRequest
from kvkeeper.v1.local_pb2 import Hello, Welcome
from tests.support import namespaces
from tests.support.harness import Rig, attention, config, eventually, new_request
from tests.support.two_hosts import TwoHosts

TOKEN = "0123456789abcdef" * 2
LOOPBACK = "127.0.0.1:0"
STRANGER, GROUP = 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
needs_owners = pytest.mark.skipif(not kernel_names_tcp_owners(), reason="the kernel does not tell")

pytest_plugins = ["tests.support.local_server"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("secrets"), trustme.CA(), trustme.CA()
    for name, authority in ("ca", ours), ("other_ca", theirs):
        authority.cert_pem.write_to_path(folder / name)
    for name, authority in ("server", ours), ("client", ours), ("impostor", theirs):
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "token").write_text(TOKEN + "\n")
    return folder


def tls(files):
    return {"tls_cert": files / "server.crt", "tls_key": files / "server.key"}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_caches(address, **options):
    with Client(address, timeout=10, **options) as client:
        return client.list_caches()


# The socket folder


def test_an_open_folder_is_closed_before_any_socket_exists(home):
    folder = home / "sockets"
    folder.mkdir()
    folder.chmod(0o777)
    with Server(Settings(listen="", metrics_listen="", socket_dir=folder)) as server:
        assert (mode(folder), list(folder.iterdir())) == (0o700, [])
        server.start()
        assert [mode(path) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    assert not list(folder.iterdir())


def test_a_folder_with_other_uses_keeps_its_permissions(serve, home):
    (home / "notes").touch()
    with pytest.raises(errors.FailedPrecondition, match="name a new subfolder"):
        serve(socket_dir=home)
    assert mode(home) == 0o755


@needs_root
def test_another_users_folder_or_link_is_refused(serve, home):
    (home / "theirs").mkdir()
    (home / "ours").mkdir()
    (home / "link").symlink_to("ours")
    for name in "theirs", "link":
        os.chown(home / name, STRANGER, STRANGER, follow_symlinks=False)
        with pytest.raises(errors.FailedPrecondition, match=f"user {STRANGER}"):
            serve(socket_dir=home / name)


def test_our_own_link_and_odd_characters_lead_to_the_folder(serve, home):
    (home / "real").mkdir()
    link = home / "a b%20?#é"
    link.symlink_to("real")
    serve(socket_dir=link)
    assert mode(home / "real") == 0o700
    with Client(link) as client, Rig(client, config(attention())) as rig:
        assert rig.scheduler.is_local


def test_a_second_server_leaves_the_first_ones_folder_alone(serve, home):
    serve()
    with pytest.raises(errors.FailedPrecondition, match="another server's"):
        serve()
    assert list_caches(home / "sockets").device == "cpu"


# Other users

_AS_STRANGER = """
import json, os, socket, sys
from kvkeeper.client import Client, KvkeeperError
from kvkeeper.v1.step_pb2 import OpenSessionRequest
folder, address, uid, gid, *groups = sys.argv[1:]
os.setgroups([int(group) for group in groups])
os.setgid(int(gid))
os.setuid(int(uid))

def over_grpc(address):
    try:
        return bool(Client(address).list_caches().version)
    except KvkeeperError:
        return False

with socket.socket(socket.AF_UNIX) as local:
    greeted = local.connect_ex(folder + "/local.sock") == 0 and bool(local.recv(64))
print(json.dumps({"local": greeted, "unix": over_grpc(folder), "tcp": over_grpc(address)}))
"""


def doors_open_to(server, uid, gid, *groups):
    arguments = server.settings.socket_dir, server.address, uid, gid, *groups
    output = subprocess.check_output([sys.executable, "-c", _AS_STRANGER, *map(str, arguments)])
    return {door for door, is_open in json.loads(output).items() if is_open}


@needs_root
@needs_owners
def test_by_default_another_user_gets_in_by_no_door(serve):
    assert doors_open_to(serve(), STRANGER, STRANGER) == set()


@needs_root
def test_the_local_socket_checks_its_peer_even_if_its_permissions_are_opened(serve, home):
    server = serve(socket_group=str(GROUP))
    for path in home / "sockets", home / "sockets/local.sock":
        path.chmod(0o777)
    assert not doors_open_to(server, STRANGER, STRANGER, GROUP + 1) & {"local", "unix"}


@needs_root
def test_a_supplementary_group_opens_the_socket_folder(serve, home):
    server = serve(socket_group=str(GROUP))
    assert (mode(home / "sockets"), mode(home / "sockets/grpc.sock")) == (0o750, 0o660)
    assert doors_open_to(server, STRANGER, STRANGER, 7, GROUP) >= {"local", "unix"}


@needs_root
@needs_owners
def test_the_loopback_port_takes_the_groups_users_from_the_user_database(serve):
    assert doors_open_to(serve(socket_group="daemon"), 1, 1) == {"local", "unix", "tcp"}


@needs_owners
def test_a_closed_connection_does_not_pass_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as connection:
            ends = connection.getsockname(), connection.getpeername()
            assert tcp_owner(*ends) == os.geteuid()
        assert tcp_owner(*ends) is None


# The network


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0"])
def test_a_port_past_loopback_takes_tls_and_a_way_to_know_clients(serve, files, home, listen):
    for settings in {}, tls(files), {"token_file": files / "token"}:
        with pytest.raises(errors.InvalidArgument, match="--tls-client-ca or --token-file"):
            serve(listen=listen, **settings)
    assert not (home / "sockets").exists()


def test_a_key_of_another_certificate_is_named(serve, files):
    with pytest.raises(errors.InvalidArgument, match="--tls-cert and --tls-key must be"):
        serve(tls_cert=files / "server.crt", tls_key=files / "client.key")


def test_a_token_guards_every_call_on_the_port_and_is_never_logged(serve, files, home, caplog):
    caplog.set_level(logging.DEBUG)
    server = serve(listen=LOOPBACK, **tls(files), token_file=files / "token")
    with (
        Client(server.address, tls_ca=files / "ca", token_file=files / "token") as client,
        Rig(client, config(attention()), local=False) as rig,
    ):
        rig.run(new_request("a", 3, [1]))
        assert client.index(rig.name) == []
        for token in None, TOKEN[:-1], TOKEN + "0":
            with Client(server.address, tls_ca=files / "ca", token=token) as stranger:
                for call in stranger.delete_cache, stranger.index, stranger.scheduler:
                    with pytest.raises(errors.Unauthenticated, match="KVKEEPER_TOKEN"):
                        call(rig.name)
                steps = stranger._endpoint.steps.StreamSteps(iter(()))
                assert steps.code() is errors.Unauthenticated.code
                stranger.check_health()
        assert len(list_caches(home / "sockets").caches) == 1
    assert "by the token check" in caplog.text
    assert TOKEN[:-1] not in caplog.text


def test_a_token_from_the_environment_guards_loopback_without_tls(serve, monkeypatch):
    monkeypatch.setenv("KVKEEPER_TOKEN", TOKEN)
    server = serve(listen=LOOPBACK)
    assert list_caches(server.address).version
    monkeypatch.delenv("KVKEEPER_TOKEN")
    with pytest.raises(errors.Unauthenticated):
        list_caches(server.address)


@pytest.mark.parametrize("text", ["", "\n", "short", f"{TOKEN}\n{TOKEN}", f"{TOKEN}é"])
def test_a_doubtful_token_stops_the_start_and_is_not_shown(serve, home, monkeypatch, text):
    (home / "token").write_text(text)
    monkeypatch.setenv("KVKEEPER_TOKEN", text)
    for settings in {"token_file": home / "token"}, {}:
        with pytest.raises(errors.InvalidArgument, match="must hold one token") as refusal:
            serve(**settings)
        assert TOKEN not in str(refusal.value)


def test_a_token_file_saved_on_windows_gives_the_same_token(serve, home):
    (home / "token").write_text(f"{TOKEN} \r\n", "utf-8-sig")
    assert list_caches(
        serve(listen=LOOPBACK, token_file=home / "token").address, token=TOKEN
    ).version


def test_client_certificates_must_come_from_the_named_authority(serve, files):
    server = serve(listen=LOOPBACK, **tls(files), tls_client_ca=files / "ca")

    def identity(name):
        return {"client_cert": files / f"{name}.crt", "client_key": files / f"{name}.key"}

    assert list_caches(server.address, tls_ca=files / "ca", **identity("client")).version
    for options in (
        {},
        {"tls_ca": files / "ca"},
        {"tls_ca": files / "ca", **identity("impostor")},
        {"tls_ca": files / "other_ca", **identity("client")},
    ):
        with pytest.raises(errors.Unavailable):
            list_caches(server.address, **options)


def test_the_health_port_serves_nothing_else(serve):
    with Client(serve(health_listen="127.0.0.1:0").health_address) as probe:
        probe.check_health()
        with pytest.raises(errors.KvkeeperError, match="Method not found"):
            probe.list_caches()


# Tickets


def redeem(client, attached):
    with contextlib.closing(client._endpoint.connect_local(attached.socket)) as channel:
        return trade(channel, attached.ticket)


def trade(channel, ticket):
    channel.send(Hello(ticket=ticket).SerializeToString())
    message, fds = channel.receive_with_fds(2)
    for fd in fds:
        os.close(fd)
    welcome = Welcome.FromString(message)
    assert bool(fds) != welcome.HasField("refused")
    return welcome


def test_a_ticket_works_once_and_for_one_cache(serve):
    denied = errors.PermissionDenied.code.value[0]
    with Client(serve().address) as client:
        attach = client._endpoint.caches.AttachWorker
        for name in "ours", "theirs":
            client.create_cache(name, config(attention()))
        first, second = (attach(AttachWorkerRequest(cache="ours")) for _ in range(2))
        with contextlib.closing(client._endpoint.connect_local(first.socket)) as channel:
            assert not trade(channel, first.ticket).HasField("refused")
            assert [cache.status.workers for cache in client.list_caches().caches] == [1, 0]
        assert redeem(client, first).refused.code == denied
        client.delete_cache("ours")
        client.create_cache("ours", config(attention()))
        assert redeem(client, second).refused.code == denied


# Namespaces

_WORKER = """
import os, socket
from kvkeeper.client import Client
assert os.getpid() == 1 and "CapPrm:\\t0000000000000000" in open("/proc/self/status").read()
assert not os.listdir("/dev/shm") and "eth0" not in dict(socket.if_nameindex()).values()
worker = Client("/run/volume").worker("c")
frame = worker.next_frame(timeout=60)
worker.kv["attn"].fill_(7)
frame.done(attachment=bytes(frame.positions.tolist()))
worker.close()
"""


def test_a_worker_in_a_container_attaches_through_the_socket_folder_alone(serve, home):
    namespaces.skip_unless_allowed()
    command = namespaces.contained([sys.executable, "-c", _WORKER], home / "sockets", "/run/volume")
    with Client(serve().address) as client:
        client.create_cache("c", config(attention()))
        with client.scheduler("c") as scheduler:
            pending = scheduler.submit(new_request("a", 3, [1]))
            subprocess.run(command, check=True)
            assert pending.result(10).attachment == bytes([0, 1, 2])
        eventually(lambda: not client.get_cache("c").status.workers)
        with client.worker("c") as worker:
            assert (worker.kv["attn"] == 7).all()


def test_a_scheduler_on_another_host_works_over_tls_and_rides_out_a_cut_link(tmp_path):
    namespaces.skip_unless_allowed()
    with TwoHosts() as hosts:
        hosts.start(tmp_path)
        assert [hosts.step(), hosts.step(cut_seconds=0.5), hosts.step()] == [0, 1, 2]


def test_the_default_port_stays_closed_where_the_kernel_cannot_name_callers(monkeypatch):
    assert access.Access(Settings()).opens_port == access.kernel_names_tcp_owners()
    monkeypatch.setattr(access, "kernel_names_tcp_owners", lambda: False)
    assert not access.Access(Settings()).opens_port
    monkeypatch.setenv("KVKEEPER_TOKEN", secrets.token_hex())
    assert access.Access(Settings()).opens_port


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "localhost:7000", "[::1]:7411"])
def test_a_named_port_takes_a_token_where_the_kernel_cannot_name_callers(
    files, monkeypatch, listen
):
    monkeypatch.setattr(access, "kernel_names_tcp_owners", lambda: False)
    for settings in {}, tls(files):
        with pytest.raises(errors.FailedPrecondition, match=r"every local user.*--token-file"):
            access.Access(Settings(listen=listen, **settings))
    for settings in {"token_file": files / "token"}, {"tls_client_ca": files / "ca", **tls(files)}:
        assert access.Access(Settings(listen=listen, **settings)).opens_port


def test_a_private_server_opens_no_port_where_the_kernel_cannot_name_callers(monkeypatch):
    monkeypatch.setattr(server_process, "kernel_names_tcp_owners", lambda: False)
    with server_process.ServerProcess() as server:
        assert server.address.startswith("unix:")
        assert list_caches(server.address).version
