"""GPT-2, in a run of its own: importing transformers here would slow every worker's forks."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent
FILES = {
    "test_it.py": HERE / "suites" / "gpt2.py",
    "finetune_gpt2.py": HERE.parents[1] / "examples" / "finetune_gpt2.py",
}
WRAPPED = ["by_block-None", "by_tied_layer-1.0", "recomputed-None", "shard_grad_op-None", "ddp-1.0"]


@pytest.fixture(scope="module")
def run(make_suite, pytestconfig):
    gpus = pytestconfig.getoption("--distgpu-simulate-gpus")
    options = [f"--distgpu-simulate-gpus={gpus}"] if gpus else []
    return make_suite(FILES).run(*options, env={"HF_HUB_OFFLINE": "1"}, dynamo=True)


@pytest.mark.parametrize(
    "name",
    [
        *(f"gpt2_trains_as_in_one_process[{case}]" for case in (*WRAPPED, "ws3")),
        "generate_runs_on_summoned_weights",
        "lora_merges_into_sharded_weights",
        "the_example_runs_under_torchrun",
    ],
)
def test_passes(run, name):
    assert run[f"test_{name}"].status == "passed", run[f"test_{name}"].text
