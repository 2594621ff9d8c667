"""Each rule's program, and its sound neighbour, gets one verdict on CPU and on simulated GPUs."""

import re
import runpy
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "suites/nccl_programs.py"
PREDICTIONS = runpy.run_path(str(SUITE))["PREDICTIONS"]
STARTS = {
    "races": r"missing wait\(\): ",
    "raises": r"on NCCL this raises: |ranks 0-1: ValueError: not enough",
    "raises or hangs": "on NCCL this raises or hangs: ",
    "hangs": "on NCCL this hangs: |deadlock: ",
    "may hang": "on NCCL this may hang: ",
    "undefined": "on NCCL this is undefined|collective mismatch",
    "wrong data": "on NCCL this (gives wrong data|swaps data)|collective mismatch in the layout",
}


@pytest.fixture(scope="module", params=["cpu", "simulated"])
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def result(make_suite, machine):
    option = "--distgpu-device=cpu" if machine == "cpu" else "--distgpu-simulate-gpus=3"
    return make_suite({"test_it.py": SUITE}).run(option)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_program_fails_as_on_nccl_and_its_neighbour_passes(result, machine, name):
    effect, report, error = PREDICTIONS[name]
    wrong, sound = result[name], result[name.replace("wrong]", "sound]")]
    if machine == "cpu" and "needs" in sound.text:
        assert (wrong.status, sound.status) == ("skipped", "skipped")
        return
    assert (wrong.status, sound.status) == ("failed", "passed"), wrong.text + sound.text
    assert "test_it.py:" in wrong.text
    if machine == "simulated" and error:
        assert error in wrong.message
        return
    if not report:
        return
    assert re.match(STARTS[effect], wrong.message), wrong.text
    assert report in wrong.message
    if wrong.message.startswith(("on NCCL", "missing wait")):
        assert "strict=False" in wrong.text
        assert machine == "simulated" or 'device="cpu" or backend="gloo"' in wrong.text


def test_a_wrong_result_is_as_wrong_on_simulated_gpus_with_the_check_off(make_suite):
    names = [name for name, (effect, _, _) in PREDICTIONS.items() if effect == "wrong data"]
    options = "--distgpu-simulate-gpus=2", "--distgpu-no-check"
    result = make_suite({"test_it.py": SUITE}).run(*options, *(f"test_it.py::{n}" for n in names))
    assert all("assert" in result[name].message.lower() for name in names), result.output
