"""Options from the command line and from each kind of configuration file."""

import pytest

from pytest_distgpu._core.settings import Settings

SHOW = """
def pytest_sessionstart():
    from pytest_distgpu._core import settings as _settings
    print(_settings.active[-1])
"""
INI = """
distgpu_device =  CPU\r
distgpu_timeout = 2.5\r
distgpu_no_check = Yes\r
distgpu_world_size = 3\r
distgpu_jitter = 5\r
distgpu_preload = json,\r
    csv\r
"""
STRINGS = """
distgpu_device = " CPU "
distgpu_timeout = " 2.5"
distgpu_no_check = "TRUE"
distgpu_world_size = "3"
distgpu_jitter = "5"
distgpu_preload = "json csv"
"""
NATIVE = """
distgpu_device = "Cpu"
distgpu_timeout = 2.5
distgpu_no_check = true
distgpu_world_size = 3
distgpu_jitter = 5
distgpu_preload = ["json", "csv"]
"""
FILES = [
    ("pytest.ini", "[pytest]" + INI),
    ("tox.ini", "[pytest]" + INI),
    ("setup.cfg", "[tool:pytest]" + INI),
    ("pyproject.toml", "[tool.pytest.ini_options]" + STRINGS),
    ("pyproject.toml", "[tool.pytest.ini_options]" + NATIVE),
]
if pytest.version_tuple >= (9,):
    FILES += [("pyproject.toml", "[tool.pytest]" + text) for text in (STRINGS, NATIVE)]


@pytest.mark.parametrize("name, text", FILES, ids=[name for name, _ in FILES])
def test_ini_values(make_suite, name, text):
    run = make_suite({name: text, "conftest.py": SHOW}).run("--distgpu-timeout", " 7 ")
    expected = Settings(
        device="cpu", timeout=7.0, no_check=True, world_size=3, jitter=5, preload=("json", "csv")
    )
    assert str(expected) in run.output
    assert "Warning" not in run.output


@pytest.mark.parametrize(
    "args, words",
    [
        ("--distgpu-device=tpu", "--distgpu-device is 'tpu': use one of 'auto', 'cpu', 'cuda'"),
        ("--distgpu-timeout=nan", "use a number of seconds above 0"),
        ("--distgpu-jitter=x", "use a whole number"),
        ("--distgpu-unmarked=-1", "use an int of 1 or more"),
        ("-o distgpu_world_size=65", "raise the ini option distgpu_max_world_size"),
        ("-o distgpu_no_check=maybe", "the ini option distgpu_no_check is 'maybe'"),
        ("-o distgpu_once=a -o distgpu_per_rank=a", "keep one"),
    ],
)
def test_bad_values_stop_the_run(make_suite, args, words):
    run = make_suite("def test(): pass").run(*args.split())
    assert (run.code, run.tests) == (pytest.ExitCode.USAGE_ERROR, {})
    assert words in run.output


@pytest.mark.parametrize("off", ["0", "Off", "false"])
def test_the_command_line_turns_off_what_a_file_turns_on(make_suite, off):
    ini = "[pytest]\ndistgpu_jitter = 1\ndistgpu_simulate_gpus = 2\ndistgpu_unmarked = 2"
    options = [f"--distgpu-{name}={off}" for name in ("jitter", "simulate-gpus", "unmarked")]
    run = make_suite({"pytest.ini": ini, "conftest.py": SHOW}).run(*options)
    assert str(Settings()) in run.output


@pytest.mark.parametrize("files, code", [([], pytest.ExitCode.USAGE_ERROR), (["test_it.py"], 0)])
def test_a_misspelt_fixture_is_named(make_suite, files, code):
    source = "import pytest\n@pytest.fixture\ndef model(): pass\ndef test(model): pass"
    run = make_suite(source).run("-o", "distgpu_once=modle", *files)
    assert run.code == code
    assert "names 'modle', but no such fixture was found: did you mean 'model'?" in run.output
