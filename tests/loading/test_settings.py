from dataclasses import replace

import pytest
import yaml
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from stoker import UserError
from stoker.core.host import Host, cgroup_free_ram, cgroup_quotas, detect_host, share_of_cores
from stoker.core.project import BUILT_IN_CONF
from stoker.loading import LoaderRequest
from stoker.loading.settings import resolve
from stoker.samples.field import Workload

from fixtures import composed

GB = 10**9
LINUX = Host("Linux", ("fork", "spawn", "forkserver"), 32, 64 * GB, 32 * GB, "cuda")
WINDOWS = Host("Windows", ("spawn",), 32, 64 * GB, None, "cuda")
MAC = Host("Darwin", ("spawn", "fork", "forkserver"), 32, 64 * GB, None, "mps")
BUILT_IN, PYTHON = Workload(True, 10_000_000), Workload(False, 10_000_000)


def settings(*overrides, host=LINUX, workload=BUILT_IN):
    return resolve(
        instantiate(composed(("data=arrays", *overrides)).loader, _convert_="all"), host, workload
    )


@pytest.mark.parametrize(
    ("preset", "workers", "prefetch"),
    [
        ("auto", 4, 2),
        ("windows_safe", 4, 2),
        ("single", 0, None),
        ("notebook", 4, 2),
        ("small_data", 4, 2),
        ("low_memory", 8, 1),
        ("heavy_augment", 6, 4),
        ("aggressive", 8, 4),
    ],
)
def test_presets_mean_what_they_say_and_are_capped_by_the_host(preset, workers, prefetch):
    large = settings(f"loader={preset}")
    assert (large.num_workers, large.prefetch_factor, large.pin_memory) == (workers, prefetch, True)
    assert large.persistent_workers == (workers > 0)
    small = settings(f"loader={preset}", host=replace(LINUX, cores=2, accelerator="cpu"))
    assert (small.num_workers, small.pin_memory, small.warnings) == (min(workers, 2), False, [])


def test_python_heavy_work_gets_processes_only_where_they_are_forked():
    def engine(*overrides, host=LINUX):
        return settings(*overrides, host=host, workload=replace(BUILT_IN, holds_gil=True)).engine

    assert engine() == "processes"
    for host in (WINDOWS, MAC, replace(LINUX, in_a_daemon=True)):
        assert engine(host=host) == "threads"
    for override in ("loader=windows_safe", "loader=notebook", "loader.engine=threads"):
        assert engine(override) == "threads"


def test_no_preset_changes_results():
    for path in BUILT_IN_CONF.glob("loader/[!_]*.yaml"):
        if path.stem != "auto":
            assert not {"batch_size", "drop_last"} & set(yaml.safe_load(path.read_bytes()))


@pytest.mark.parametrize("host", [LINUX, WINDOWS, MAC])
def test_windows_safe_is_the_same_on_every_os(host):
    assert settings("loader=windows_safe", host=host).engine == "threads"
    got = settings("loader=windows_safe", host=host, workload=PYTHON)
    assert (got.engine, got.num_workers, got.start_method) == ("processes", 3, "spawn")
    assert got.persistent_workers


def test_notebook_loads_inline_where_threads_would_not_be_repeatable():
    assert settings("loader=notebook", workload=PYTHON).num_workers == 0
    assert settings("loader=notebook", "loader.start_method=spawn").engine == "threads"


@pytest.mark.parametrize("typed", ["start_method=spawn", "persistent_workers=false"])
def test_a_setting_that_only_processes_have_chooses_processes(typed):
    assert settings(f"loader.{typed}").engine == "processes"


def test_typed_numbers_are_obeyed_with_a_warning():
    host = replace(LINUX, cores=2, available_ram=GB)
    got = settings("loader.num_workers=16", "loader.prefetch_factor=9", host=host)
    assert (got.num_workers, got.prefetch_factor) == (16, 9)
    assert "2 usable cores" in got.warnings[0]
    assert "1 GB of available RAM" in got.warnings[1]


def test_forced_threads_warn_that_the_run_is_not_repeatable():
    assert "not repeatable" in settings("loader.engine=threads", workload=PYTHON).warnings[0]


def test_automatic_settings_fit_64_mb_of_shared_memory():
    got = settings("loader=aggressive", host=replace(LINUX, shared_memory=64e6), workload=PYTHON)
    assert (got.num_workers, got.prefetch_factor, got.warnings) == (3, 1, [])
    assert "64 MB of shared memory" in got.describe()


def test_windows_starts_fewer_processes_when_ram_is_short():
    assert settings(host=replace(WINDOWS, available_ram=6 * GB), workload=PYTHON).num_workers == 2


def test_a_start_method_that_the_os_lacks_is_an_error():
    with pytest.raises(UserError, match="fork does not exist on Windows"):
        settings("loader.start_method=fork", host=WINDOWS)


@given(st.integers(1, 64), st.integers(10**6, 10**11), st.integers(1, 10**9), st.booleans())
def test_automatic_settings_leave_a_fifth_of_ram_free(cores, ram, batch_bytes, suits_threads):
    host = replace(LINUX, cores=cores, available_ram=ram)
    got = resolve(LoaderRequest(), host, Workload(suits_threads, batch_bytes))
    assert got.num_workers <= cores
    assert got.num_workers * (got.prefetch_factor or 0) * batch_bytes <= 0.8 * ram
    assert not got.warnings


@given(
    st.builds(
        LoaderRequest,
        num_workers=st.sampled_from(["auto", 0, 2]),
        prefetch_factor=st.sampled_from(["auto", None, 4]),
        persistent_workers=st.sampled_from(["auto", True, False]),
        start_method=st.sampled_from(["auto", None, "spawn"]),
        timeout=st.sampled_from([0, 5]),
    )
)
def test_any_grid_resolves_to_settings_that_pytorch_accepts(request):
    got = resolve(request, replace(WINDOWS, cores=1), PYTHON)
    loader = DataLoader(
        [],
        num_workers=min(got.num_workers, 1),
        prefetch_factor=got.prefetch_factor,
        persistent_workers=got.persistent_workers,
        multiprocessing_context=got.start_method,
        timeout=got.timeout,
    )
    assert list(loader) == [] if not got.num_workers else got.timeout == request.timeout


def test_cores_follow_affinity_quota_and_ranks():
    assert share_of_cores(64, 64, [2.5], 1) == 2
    assert share_of_cores(64, 64, [0.5], 1) == 1
    assert share_of_cores(64, 64, [], 4) == 16
    assert share_of_cores(64, 16, [], 4) == 16
    assert detect_host().cores >= 1


def test_limits_are_read_from_both_versions_of_cgroups(tmp_path):
    files = {
        "v2/cpu.max": "150000 100000",
        "v2/memory.max": "1000",
        "v2/memory.stat": "anon 300\nfile 600",
        "v1/cpu.cfs_quota_us": "400000",
        "v1/cpu.cfs_period_us": "100000",
        "v1/memory.limit_in_bytes": "500",
        "v1/memory.stat": "total_rss 100",
        "free2/cpu.max": "max 100000",
        "free2/memory.max": "max",
        "free1/cpu.cfs_quota_us": "-1",
        "free1/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="ascii")
    folders = [tmp_path / name for name in ("v2", "v1", "free2", "free1", "missing")]
    assert cgroup_quotas(folders) == [1.5, 4]
    assert cgroup_free_ram(folders) == [700, 400]
