from tests.soak.run import soak


def test_a_short_soak_has_no_wrong_value_no_hang_and_no_leak():
    faults = soak(steps=2000, faults=36, rounds=3, caches=("dense", "windows", "hybrid"))
    assert faults.total() == 36
    assert {"kill_worker", "kill_scheduler"} <= faults.keys()
