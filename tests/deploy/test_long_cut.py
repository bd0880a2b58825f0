from tests.support import namespaces
from tests.support.two_hosts import TwoHosts


def test_a_scheduler_reconnects_after_a_cut_that_outlasts_its_connection(tmp_path):
    namespaces.skip_unless_allowed()
    with TwoHosts() as hosts:
        hosts.start(tmp_path)
        assert hosts.step() == 0
        before = hosts.scheduler_port()
        assert [hosts.step(cut_seconds=20), hosts.step()] == [1, 2]
        assert hosts.scheduler_port() != before
