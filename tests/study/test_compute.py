import pytest

from sigmadice.errors import InputError
from sigmadice.jobs.compute import assign_devices, check_compute
from sigmadice.study.settings import StudySettings


def create_settings(**settings):
    return StudySettings(patient="a", synthetic="b", **settings)


@pytest.mark.parametrize(
    ("settings", "gpu_count", "expected_devices"),
    [
        ({}, 0, ["cpu"] * 8),
        ({"threads_per_model": 3}, 0, ["cpu"] * 2),
        ({"threads_per_model": 16}, 0, ["cpu"]),
        ({"workers": 3}, 0, ["cpu"] * 3),
        ({"compute": "cpu"}, 2, ["cpu"] * 8),
        ({}, 2, ["cuda:0", "cuda:1"]),
        ({"compute": "gpu", "workers": 4}, 2, ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]),
        ({"compute": "gpu", "workers": 1}, 2, ["cuda:0"]),
    ],
)
def test_devices_are_assigned_on_eight_cores(settings, gpu_count, expected_devices):
    assert assign_devices(create_settings(**settings), core_count=8, gpu_count=gpu_count) == expected_devices


def test_compute_gpu_never_falls_back_to_the_cpu():
    with pytest.raises(InputError, match="no GPU"):
        assign_devices(create_settings(compute="gpu"), core_count=8, gpu_count=0)


def test_slurm_must_be_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="compute: slurm needs"):
        check_compute(create_settings(compute="slurm"))
