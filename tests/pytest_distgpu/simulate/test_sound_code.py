"""Code that is right on GPUs passes on simulated ones. Each inner test is a case here."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"
CASES = [
    f"{file.name}::{name}"
    for file in sorted((SUITES / "sound").glob("test_*.py"))
    for name in re.findall(r"def (test_\w+)", file.read_text("utf-8"))
]
# From the suite in torch's wheel, which passes on real GPUs. A benchmark runs all of it.
SAMPLE = [
    "test_DistributedDataParallel_SyncBatchNorm_Channels_Last",
    "test_all_reduce_sum_cuda_async",
    "test_all_to_all_single_unequal_split_cuda",
    "test_batch_isend_irecv_nccl",
    "test_ddp_compile_static_graph",
    "test_ddp_join_model_equivalence",
    "test_all_gather_object_default_pg",
    "test_reduce_scatter_v_cuda",
    "test_send_recv_nccl_autograd_profiler",
]


@pytest.fixture(scope="module")
def sound(make_suite):
    suite = make_suite(SUITES / "sound").write({"test_shipped.py": SUITES / "shipped.py"})
    own = sorted({case.partition("::")[0] for case in CASES})
    return suite.run(
        "--distgpu-simulate-gpus=4",
        "--distgpu-torch-suites",
        *own,
        *(f"test_shipped.py::TestNccl::{name}" for name in SAMPLE),
        env={"BACKEND": "nccl", "WORLD_SIZE": "2", "TEMP_DIR": str(suite.path)},
        dynamo=True,
    )


@pytest.mark.parametrize("case", [*CASES, *(f"test_shipped.py::{name}" for name in SAMPLE)])
def test_passes(sound, case):
    file, name = case.split("::")
    wanted = re.compile(rf"{file}::(\w+::)?{name}(\[.*)?")
    reports = [report for report in sound.reports if wanted.fullmatch(report["nodeid"])]
    texts = [report["text"] for report in reports]
    assert {report["outcome"] for report in reports} == {"passed"}, "".join(texts) or sound.output


def test_the_summary_says_simulated(sound):
    assert "GPUs were simulated (--distgpu-simulate-gpus=4); no test ran on a real" in sound.output
    assert "tests on simulated cuda with nccl" in sound.output
    assert " on cuda " not in sound.output
    assert "ran its graphs without Inductor's code generation" in sound.output


def test_triton_kernels(make_suite):
    # ci/env puts Triton there, since beside torch it would slow down every import of Dynamo.
    extra = Path(sys.prefix, "extra")
    if not (extra / "triton").exists() and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    suite = make_suite(SUITES / "triton_kernels.py")
    options = ["--distgpu-simulate-gpus=1", "-o", f"pythonpath={shlex.quote(str(extra))}"]
    run = suite.run(*options)
    for name in ("kernel", "a_cpu_tensor_is_refused", "bfloat16", "kernel_in_a_graph"):
        assert run[f"test_{name}"].status == "passed", run.output
    assert run["test_kernel_in_compiled_code"].status == "passed", run.output
    assert "cannot run libdevice.tanh()" in run["test_libdevice"].text
    race = run["test_what_a_kernel_writes_can_race"]
    assert race.status == "failed"
    assert "writes it in double_less_largest" in race.text
    assert "y.sum()" in race.text
