"""--distgpu-unmarked, on suites that were written for `torchrun -m pytest`."""

import pytest

# Each file finds its rank in another way. A rank that kept the pytest process's would be rank 0.
MODULES = {
    "test_reads.py": """
        import os, signal, time, unittest
        import pytest, torch
        import torch.distributed as dist

        RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        os.environ.setdefault("OWN_CACHE", f"cache-{RANK}")
        os.environ["FOR_ALL"] = "1"

        @pytest.fixture(scope="session")
        def group():
            dist.init_process_group("gloo")
            yield dist.group.WORLD
            dist.destroy_process_group()

        def test_true_ranks(group):
            seen = [None] * SIZE
            dist.all_gather_object(seen, (RANK, os.environ["OWN_CACHE"]), group)
            assert seen == [(rank, f"cache-{rank}") for rank in range(3)]

        @pytest.mark.parametrize("device", [f"cpu:{RANK}"])
        def test_own_parameter(device, rank):
            assert device == f"cpu:{rank}"

        def test_dies(group):
            if RANK == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()

        def test_fails_on_one(group):
            assert RANK != 1
            dist.barrier()

        @pytest.mark.skipif(SIZE != 3, reason="the pytest process must know the size too")
        def test_goes_on(group):
            assert group.size() == 3

        @pytest.mark.skipif(SIZE < 4, reason="needs 4 ranks")
        def test_skipped():
            raise AssertionError

        @pytest.mark.skipif(RANK != 0, reason="rank 0 only")
        def test_slow_failure_beside_a_skip():
            time.sleep(1.8)  # longer than peers are given once a rank has failed
            raise AssertionError

        @pytest.mark.skipif(RANK != 2, reason="the last rank only")
        def test_fails_where_rank_0_skips():
            raise KeyError

        class Last(unittest.TestCase):
            @unittest.skipUnless(RANK == 2, "the last rank only")
            def test_fails(self):
                raise KeyError

            @unittest.skip("nowhere")
            def test_skipped(self):
                raise KeyError

        @pytest.mark.world_size(2)
        def test_marked(world_size):
            assert SIZE == world_size == 2
    """,
    "test_opens.py": """
        import unittest
        import pytest, torch
        from torch.distributed import init_process_group
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        init_process_group("gloo")
        PAIR = dist.new_group([0, 1], backend="gloo")
        OTHERS = dist.new_group([1, 2])
        MESH = init_device_mesh("cpu", (dist.get_world_size(),))
        TOTAL = torch.tensor(dist.get_rank())
        dist.all_reduce(TOTAL)
        dist.barrier()

        RANK = dist.get_rank()
        FROM_LAST, PART, GATHERED, NOTE = [RANK], [None], [None] * 3, [RANK]
        dist.broadcast_object_list(FROM_LAST, src=2)
        dist.scatter_object_list(PART, list("abc") if RANK == 1 else None, src=1)
        dist.gather_object(RANK, None if RANK else GATHERED)
        if RANK < 2:
            [dist.recv_object_list, dist.send_object_list][RANK](NOTE, 1 - RANK)

        def test_real_objects(rank):
            assert (FROM_LAST, PART, NOTE) == ([2], ["abc"[rank]], [max(rank, 1)])
            assert rank or GATHERED == [0, 1, 2]

        @pytest.mark.skipif(dist.get_backend() != "gloo", reason="gloo only")
        def test_real_groups(rank):
            assert (TOTAL.item(), MESH.get_local_rank()) == (3, rank)
            assert dist.get_rank(OTHERS) == rank - 1

        def test_mismatch():
            op = dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM
            dist.all_reduce(torch.ones(1), op)

        class Case(unittest.TestCase):
            def test_case(self):
                self.assertEqual(TOTAL.item(), 3)
    """,
    "test_store.py": """
        import os
        import torch.distributed as dist

        env = os.environ
        STORE = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), 3, env["RANK"] == "0")

        def test_own_store(rank):
            dist.init_process_group("gloo", store=STORE, rank=rank, world_size=3)
            dist.barrier()
    """,
    "test_unaware.py": """
        import os, pytest

        os.environ["FOR_ALL"] = "1"

        class TestOwnSize:
            world_size = 8

            @pytest.mark.parametrize("world_size", [4])
            def test_it(self, world_size):
                assert (self.world_size, world_size) == (8, 4)

        def test_keeps_its_variable(rank):
            assert (os.environ["FOR_ALL"], os.environ["RANK"]) == ("1", str(rank))
    """,
}
CONFTEST = {
    "conftest.py": """
        import os
        import torch.distributed as dist

        os.environ.setdefault("OWN_LOG", f"log-{os.environ['LOCAL_RANK']}")

        def pytest_sessionstart():
            dist.init_process_group("gloo")

        def pytest_runtest_teardown():
            dist.barrier()

        def pytest_sessionfinish():
            dist.barrier()
            dist.destroy_process_group()
    """,
    "test_it.py": """
        import os
        import torch.distributed as dist

        def test_true_ranks():
            seen = [None] * 2
            dist.all_gather_object(seen, os.environ["OWN_LOG"])
            assert seen == ["log-0", "log-1"]
    """,
}


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(MODULES).run("--distgpu-unmarked=3")


def test_outcomes(run):
    assert run.statuses == {
        "test_true_ranks": "passed",
        "test_own_parameter[cpu:0]": "passed",
        "test_dies": "failed",
        "test_fails_on_one": "failed",
        "test_goes_on": "passed",
        "test_skipped": "skipped",
        "test_slow_failure_beside_a_skip": "failed",
        "test_fails_where_rank_0_skips": "failed",
        "Last::test_fails": "failed",
        "Last::test_skipped": "skipped",
        "test_marked": "passed",
        "test_real_objects": "passed",
        "test_real_groups": "passed",
        "test_mismatch": "failed",
        "Case::test_case": "passed",
        "test_own_store": "passed",
        "TestOwnSize::test_it[4]": "passed",
        "test_keeps_its_variable": "passed",
    }, run.output


def test_ranks_are_forks_of_a_template_that_has_torch(run):
    assert "start: fresh (a process group is opened on import), ranks import" in run.output


def test_one_report_names_the_rank_at_fault(run):
    assert run["test_dies"].message.startswith("rank 2: killed by SIGKILL")
    assert run["test_fails_on_one"].message == "rank 1: assert 1 != 1"
    assert run["test_fails_where_rank_0_skips"].message == "rank 2: KeyError"
    assert "Skipped: needs 4 ranks" in run["test_skipped"].text
    assert "MAX" in run["test_mismatch"].text


def test_a_group_that_conftest_opens_under_xdist(make_suite):
    run = make_suite(CONFTEST).run("-o", "distgpu_unmarked=2", "-p", "xdist", "-n", "1")
    run.assert_all_passed(1)


def test_a_group_that_is_closed_again_on_import_still_rules_out_a_fork(make_suite):
    source = """
        import torch.distributed as dist

        dist.init_process_group("gloo")
        RANK = dist.get_rank()
        dist.destroy_process_group()

        def test_it(rank):
            assert RANK == rank
    """
    make_suite(source).run("--distgpu-unmarked=2").assert_all_passed(1)


def test_forked_ranks_open_real_groups(make_suite):
    source = """
        import torch
        import torch.distributed as dist

        def test_it():
            dist.init_process_group("gloo")
            total = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(total)
            assert total == 3
            ranks = [None, None]
            dist.all_gather_object(ranks, dist.get_rank())
            assert ranks == [0, 1]
    """
    run = make_suite(source).run("--distgpu-unmarked=2", env={"CUDA_VISIBLE_DEVICES": ""})
    run.assert_all_passed(1)
    assert "start: fork\n" in run.output
