"""GPT-2, in a run of its own: importing transformers here would slow every worker's forks."""

from pathlib import Path

HERE = Path(__file__).parent
FILES = {
    "test_it.py": HERE / "suites" / "gpt2.py",
    "finetune_gpt2.py": HERE.parents[1] / "examples" / "finetune_gpt2.py",
}


def test_gpt2(make_suite, pytestconfig):
    gpus = pytestconfig.getoption("--distgpu-simulate-gpus")
    options = [f"--distgpu-simulate-gpus={gpus}"] if gpus else []
    run = make_suite(FILES).run(*options, env={"HF_HUB_OFFLINE": "1"}, dynamo=True)
    run.assert_all_passed(9)
