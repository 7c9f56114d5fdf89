import os

from batchstudio.base.machine import usable_cores
from batchstudio.history.recording import files


def test_a_job_pinned_on_a_large_machine_writes_with_half_of_its_own_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(40, 46)), raising=False)
    limits = files._half_the_cores.__wrapped__().spec.to_json()
    assert limits == {"data_copy_concurrency": {"limit": 3}, "file_io_concurrency": {"limit": 3}}


def test_a_system_that_tells_of_no_pinning_has_all_its_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cores() == 128
