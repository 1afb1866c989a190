"""The budget respects a container's or a SLURM job's memory limit."""

import pytest
import tiny

from jaxinterp.engine import costs, devices

MIB = 2**20


@pytest.fixture
def write_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "GROUPS", tmp_path)
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/", "memory.max": 400 * MIB},
        {"cgroup": "0::/job/step", "job/memory.max": 400 * MIB, "job/step/memory.max": "max"},
        {"cgroup": "0::/a/b", "a/memory.max": 900 * MIB, "a/b/memory.max": 400 * MIB},
        {"cgroup": "4:memory:/docker/1f\n3:cpu:/\n0::/", "memory/memory.limit_in_bytes": 400 * MIB},
    ],
)
def test_the_limit_of_a_control_group(write_groups, files):
    write_groups(files)
    assert devices.host_bytes() == 400 * MIB
    assert costs.budget(tiny.load("llama").network) == 100 * MIB


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": 400}, {"MEM_PER_CPU": 100, "CPUS_ON_NODE": 4}])
def test_the_limit_of_a_slurm_job(write_groups, monkeypatch, job):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert devices.host_bytes() == 400 * MIB


def test_no_limit_leaves_the_hosts_memory(write_groups, monkeypatch):
    physical = devices.host_bytes()
    write_groups({"cgroup": "4:memory:/\n0::/a", "memory/memory.limit_in_bytes": 2**63 - 4096})
    write_groups({"a/memory.max": "max", "other/memory.max": MIB})
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert devices.host_bytes() == physical > 400 * MIB
