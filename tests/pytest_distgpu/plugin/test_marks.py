"""Sizes, gates and bad marks."""

import pytest

SOURCE = """
import os, pytest
from pytest_distgpu.testcase import DistributedTestCase

def size(n):
    assert os.environ.get("WORLD_SIZE") == (n and str(n))

@pytest.mark.world_size(1, 3)
def test_several(world_size, request):
    assert request.node.name == f"test_several[ws{world_size}]"

@pytest.mark.world_size([1, 2])
@pytest.mark.parametrize("n", [None, pytest.param(3, marks=pytest.mark.world_size(3))])
def test_param_wins(n, world_size):
    assert world_size == (n or world_size)

@pytest.mark.world_size(1)
class Base:
    def test_method(self):
        size(self.expected)

class TestInherits(Base):
    expected = 1

    @pytest.mark.world_size(3)
    def test_closer(self):
        size(3)

@pytest.mark.world_size(3)
class TestOverrides(Base):
    expected = 3

class TestAttribute:
    world_size = 3

    def test_with_comms(self, with_comms):
        size(3)

    def test_plain(self):
        size(None)

@pytest.mark.parametrize("world_size", [1, 3])
def test_parameter(with_comms, world_size):
    size(world_size)

def test_default(with_comms):
    size(2)

@pytest.mark.world_size(2, backend=" GLOO ", device="Cpu", timeout=60, check=False)
def test_spellings(with_comms):
    assert (with_comms.backend, with_comms.device.type) == ("gloo", "cpu")

@pytest.mark.requires_backend("gloo")
@pytest.mark.skip_if_asan
def test_gates_open():
    size(None)

@pytest.mark.requires_backend("xccl")
def test_backend_missing(with_comms): pass

@pytest.mark.gpu(64)
def test_gpus_missing(): pass

@pytest.mark.skip
@pytest.mark.world_size(0)
def test_skip_comes_first(): pass

class TestDisagrees:
    @pytest.fixture
    def world_size(self):
        return 3

    def test(self, with_comms, world_size): pass

def test_rank_alone(rank): pass
"""

BAD = {
    "world_size(0)": "is 0: use an int of 1 or more",
    "world_size(-1)": "is -1",
    "world_size(2.5)": "is 2.5",
    "world_size('2')": "is '2'",
    "world_size(True)": "is True",
    "world_size(None)": "is None",
    "world_size()": "is missing",
    "world_size": "is missing",
    "world_size([])": "is missing",
    "world_size(2, 0)": "is 0",
    "world_size(65)": "distgpu_max_world_size",
    "world_size(2, timout=1)": "'timout' is unknown: use backend, device, timeout, check",
    "world_size(2, backend='glue')": "use one of 'gloo'",
    "world_size(2, device='tpu')": "use one of 'auto'",
    "world_size(2, timeout=0)": "seconds above 0",
    "world_size(2, check='no')": "use True or False",
    "world_size(2, backend='nccl', device='cpu')": "NCCL cannot run on",
    "gpu(0)": "is 0",
    "gpu(1, 2)": "write gpu(2)",
    "requires_backend()": 'write requires_backend("nccl")',
    "requires_backend('glue')": "use one of 'gloo'",
}
UNEXPANDABLE = """
@pytest.mark.parametrize("x", [pytest.param(1, marks=pytest.mark.world_size(2, 3))])
def test_on_param(x): pass

@pytest.mark.world_size(2, 3)
class TestCase(DistributedTestCase):
    def test(self): pass
"""


@pytest.fixture(scope="module")
def run(make_suite):
    bad = "".join(
        f"\n@pytest.mark.xfail\n@pytest.mark.{mark}\ndef test_bad{index}(): assert 0\n"
        for index, mark in enumerate(BAD)
    )
    return make_suite(SOURCE + UNEXPANDABLE + bad).run("--strict-markers")


def test_sizes_and_ids(run):
    assert [name for name, status in run.statuses.items() if status == "passed"] == [
        "test_several[ws1]",
        "test_several[ws3]",
        "test_param_wins[None-ws1]",
        "test_param_wins[None-ws2]",
        "test_param_wins[3]",
        "TestInherits::test_method",
        "TestInherits::test_closer",
        "TestOverrides::test_method",
        "TestAttribute::test_with_comms",
        "TestAttribute::test_plain",
        "test_parameter[1]",
        "test_parameter[3]",
        "test_default",
        "test_spellings",
        "test_gates_open",
    ]


def test_gates_skip_with_a_reason(run):
    assert "needs the xccl backend" in run["test_backend_missing"].text
    assert "needs 64 GPUs" in run["test_gpus_missing"].text
    assert run["test_skip_comes_first"].status == "skipped"
    assert "distgpu: 1 test skipped for lack of GPUs" in run.output


@pytest.mark.parametrize("index, mark", list(enumerate(BAD)), ids=list(BAD))
def test_a_bad_mark_fails_its_own_test(run, index, mark):
    test = run[f"test_bad{index}"]
    assert test.status == "failed"
    assert f"test_bad{index} did not run" in test.text
    assert BAD[mark] in test.text


@pytest.mark.parametrize("name", ["test_on_param[1]", "TestCase::test"])
def test_sizes_that_cannot_be_expanded(run, name):
    assert run[name].status == "failed"
    assert "give one size here" in run[name].text


def test_fixtures_that_cannot_work(run):
    assert "is 3, but the test runs on 2 ranks" in run["TestDisagrees::test"].text
    assert "exists only in a rank: mark the test" in run["test_rank_alone"].text


NEEDS_GPUS = """
import pytest

@pytest.mark.gpu
@pytest.mark.world_size(2)
def test_ranks(with_comms):
    assert with_comms.device.type == "cpu"

@pytest.mark.skip_if_asan
def test_asan(): pass
"""


@pytest.mark.parametrize("policy, status", [("fail", "failed"), (" CPU ", "passed")])
def test_missing_gpus(make_suite, policy, status):
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_TEST_WITH_ASAN": "1"}
    run = make_suite(NEEDS_GPUS).run(f"--distgpu-missing-gpu={policy}", env=env)
    assert run.statuses == {"test_ranks": status, "test_asan": "skipped"}


OWN_NAMES = {
    "pytest.ini": "[pytest]\nmarkers =\n  gpu: slow\n  world_size(n): ours",
    "conftest.py": """
        import pytest

        @pytest.fixture
        def with_comms(): return "own"

        @pytest.fixture
        def rank(): return 7
    """,
    "own_plugin.py": """
        import pytest

        @pytest.fixture
        def world_size(): return 2
    """,
    "test_it.py": """
        import os, sys, pytest

        @pytest.mark.gpu("any", "words")
        def test_gpu(): pass

        @pytest.mark.world_size(2, 3)
        def test_size(): pass

        def test_fixtures(with_comms, rank, world_size):
            assert (with_comms, rank, world_size) == ("own", 7, 2)

        @pytest.mark.skip_if_asan
        def test_untouched():
            assert "torch" not in sys.modules
            assert type(os.environ) is os._Environ
    """,
}


def test_a_projects_own_names_are_left_alone(make_suite):
    run = make_suite(OWN_NAMES).run("-p", "own_plugin")
    run.assert_all_passed(4)
    assert "the project's own 'gpu' mark on 1 test was left alone" in run.output


@pytest.mark.parametrize("how", [("-p", "distgpu"), ("-o", "distgpu_claim_marks=True")])
def test_they_can_be_claimed(make_suite, how):
    env = {"PYTEST_PLUGINS": ""} if "-p" in how else {}
    run = make_suite(OWN_NAMES).run("--collect-only", "-q", *how, env=env)
    assert "test_size[ws3]" in run.output
