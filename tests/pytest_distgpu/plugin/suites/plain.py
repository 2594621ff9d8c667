import sys


def test_plain():
    ours = [name for name in sys.modules if name.startswith("pytest_distgpu")]
    assert len(ours) <= 20, ours
    assert "torch" not in sys.modules
