import pytest

from pytest_distgpu._launch.devices import cores


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, [3]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/cpu.max": "400000 100000"}, [4]),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/f0", version_1("cpu,cpuacct", 200000), [2]),
        ("4:cpu:/job", version_1("cpu", -1) | version_1("cpu/job", 50000), [1]),
        ("", {}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(set(cores.quotas(f"{tmp_path}/membership", str(tmp_path)))) == expected


def test_slurms_allocation(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "24")
    assert min(cores.quotas(f"{tmp_path}/none", str(tmp_path))) == 6


@pytest.mark.parametrize("available, ranks, threads", [(2, 8, 1), (12, 4, 3), (224, 2, 8)])
def test_threads_for_each_rank(monkeypatch, available, ranks, threads):
    monkeypatch.setattr(cores, "available", lambda: available)
    assert cores.threads_for_each(ranks) == threads
