"""Sizes, gates and bad marks."""

from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


PASSING = [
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


@pytest.fixture(scope="module")
def run(make_suite):
    bad = "import pytest\n" + "".join(
        f"\n@pytest.mark.xfail\n@pytest.mark.{mark}\ndef test_bad{index}(): assert 0\n"
        for index, mark in enumerate(BAD)
    )
    suite = make_suite({"test_it.py": SUITES / "marks.py", "test_wrong.py": bad})
    return suite.run("--strict-markers")


@pytest.mark.parametrize("name", PASSING)
def test_size_and_id(run, name):
    assert run[name].status == "passed", run[name].text


def test_the_order_is_kept_and_no_other_test_passes(run):
    assert [name for name, status in run.statuses.items() if status == "passed"] == PASSING


@pytest.mark.parametrize(
    "name, words",
    [("test_backend_missing", "needs the xccl backend"), ("test_gpus_missing", "needs 64 GPUs")],
)
def test_a_gate_skips_with_a_reason(run, name, words):
    assert run[name].status == "skipped"
    assert words in run[name].text


def test_a_skip_mark_comes_before_a_bad_mark(run):
    assert run["test_skip_comes_first"].status == "skipped"


def test_the_summary_counts_skips_for_lack_of_gpus(run):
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


@pytest.mark.parametrize(
    "name, words",
    [
        ("TestDisagrees::test", "is 3, but the test runs on 2 ranks"),
        ("test_rank_alone", "exists only in a rank: mark the test"),
    ],
)
def test_a_fixture_that_cannot_work(run, name, words):
    assert words in run[name].text


@pytest.mark.parametrize("policy, status", [("fail", "failed"), (" CPU ", "passed")])
def test_missing_gpus(make_suite, policy, status):
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_TEST_WITH_ASAN": "1"}
    run = make_suite(SUITES / "needs_gpus.py").run(f"--distgpu-missing-gpu={policy}", env=env)
    assert run.statuses == {"test_ranks": status, "test_asan": "skipped"}


def test_a_projects_own_names_are_left_alone(make_suite):
    run = make_suite(SUITES / "own_names").run("-p", "own_plugin", cold=True)
    run.assert_all_passed(4)
    assert "the project's own 'gpu' mark on 1 test was left alone" in run.output


@pytest.mark.parametrize("how", [("-p", "distgpu"), ("-o", "distgpu_claim_marks=True")])
def test_they_can_be_claimed(make_suite, how):
    env = {"PYTEST_PLUGINS": ""} if "-p" in how else {}
    run = make_suite(SUITES / "own_names").run("--collect-only", "-q", *how, env=env)
    assert "test_size[ws3]" in run.output
