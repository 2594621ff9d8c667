"""A rank that has failed must not hold its test until the timeout."""

SOURCE = """
    import threading, time, pytest, torch.distributed as dist

    pytestmark = pytest.mark.world_size(2, device="cpu", timeout=60)

    def test_thread_left_running(with_comms, rank):
        if rank:
            threading.Thread(target=threading.Event().wait).start()
            raise KeyError

    @pytest.fixture
    def group_in_teardown(with_comms):
        yield
        dist.new_group()

    def test_teardown_needs_a_peer(group_in_teardown, rank):
        if rank:
            raise KeyError
        time.sleep(600)
"""


def test_the_failure_is_reported_before_the_timeout(make_suite):
    result = make_suite(SOURCE).run()
    assert list(result.statuses.values()) == ["failed", "failed"], result.output
    for test in result.tests.values():
        assert test.message.startswith("rank 1: KeyError")
        assert test.duration < 60
