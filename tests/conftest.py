"""Keeps the tests away from the user's files, and shares the batches that are slow to compile."""

import importlib
import importlib.metadata
import os
import pathlib
import platform
import runpy
import tempfile

import hypothesis
import platformdirs
import pytest

# Compiled programs outlast a run and a checkout, so that the next run is quicker.
# The workers of xdist inherit the folder.
os.environ["XDG_CACHE_HOME"] = os.environ.setdefault(
    "BATCHSTUDIO_TEST_CACHE", str(platformdirs.user_cache_path("batchstudio-tests"))
)
_HOME = tempfile.TemporaryDirectory()
os.environ["HOME"] = _HOME.name
os.environ["WARP_CACHE_PATH"] = os.path.join(os.environ["XDG_CACHE_HOME"], "warp")
os.environ["XDG_RUNTIME_DIR"] = tempfile.mkdtemp(dir=_HOME.name)
# Several processes of the suite may share a GPU. `make gpu` runs one, with JAX's default.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Some tests step MJX before they import `Simulation`, which would set this for XLA's threads.
os.environ.setdefault("PJRT_NPROC", "4")
# Compiling is most of the suite's time. A test of Brax's bits sets its own flags.
_QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
if importlib.metadata.version("jaxlib").startswith("0.10.") and platform.machine() == "x86_64":
    # The older emitters are quicker again, and later versions abort on their flag. They round
    # differently from one program to the next unless fused multiply-adds are ruled out.
    _QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_max_isa=AVX"
    # Together, these take another third off a compile.
    _QUICK += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
    _QUICK += " --xla_cpu_parallel_codegen_split_count=1"
    _QUICK += " --xla_llvm_enable_alias_scope_metadata=false"
    _QUICK += " --xla_llvm_enable_noalias_metadata=false"
os.environ.setdefault("XLA_FLAGS", _QUICK)
# Without these settings of glibc's, XLA spends a fifth of a compile in `malloc` and `free`.
os.environ.setdefault(
    "GLIBC_TUNABLES",
    "glibc.malloc.tcache_count=4000:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432",
)
_STARTUP = pathlib.Path(__file__).parent / "support" / "startup"
_PYTHONPATH = os.environ.get("PYTHONPATH", "")
if str(_STARTUP) not in _PYTHONPATH:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), _PYTHONPATH]))
    runpy.run_path(str(_STARTUP / "sitecustomize.py"))
for name in ("DISPLAY", "WAYLAND_DISPLAY", "JAX_COMPILATION_CACHE_DIR", "XDG_CONFIG_HOME"):
    os.environ.pop(name, None)

hypothesis.settings.register_profile("ours", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("ours")


# The longest files go first, so that no worker is left with one at the end. The files that build
# Warp's kernels are apart, so that the later ones find them in the cache.
_LONGEST = (
    "test_backends",
    "test_end_to_end",
    "test_mjlab",
    "test_run",
    "test_tutorial",
    "test_link",
    "test_exactness",
    "test_h100",
    "test_explain",
    "test_examples",
    "test_benchmark",
    "test_evaluate",
    "test_true_branches",
    "test_onnx",
    "test_c_mujoco",
    "test_derived",
    "test_light_install",
    "test_keys_on_screen",
    "test_warp",
    "test_sharding",
    "test_brax",
    "test_playground",
    "test_cli",
    "test_edits",
    "test_checkpoints",
    "test_debugger",
    "test_reload",
    "test_branches",
    "test_forms",
    "test_tasks",
    "test_runs",
    "test_recordings",
    "test_overlay_keys",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(_LONGEST)}
    # This file makes many of Studio's web viewers in one process, as no program does. It is suspected
    # of making later windows there abort in the garbage collector, so none follows it.
    last = {"test_web_viewer": len(places) + 1}
    items.sort(key=lambda item: (places | last).get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", "Only a test marked gpu may be skipped."
    return report


@pytest.fixture(autouse=True, scope="session")
def _points_by_steps_alone():
    """Keeps a busy machine from giving a test's log the early points of a slow trainer."""
    from batchstudio.probe import run_log

    run_log._EARLY_SECONDS = run_log._FIRST_POINT_SECONDS = 3600.0


def _shared(task, **options):
    """Returns a fixture that compiles a simulation once, and gives it to each test at row 0."""
    made = []

    @pytest.fixture
    def fixture():
        import batchstudio as bs

        if not made:
            made.append(bs.Simulation(task() if callable(task) else task, **options))
        made[0].batch.clear_overrides()
        made[0].batch.reset()
        return made[0]

    return fixture


cartpole = _shared("cartpole", num_envs=20, history=2.0)
quadruped = _shared("quadruped", num_envs=32)
counter = _shared("tests.support.tasks:Counter", num_envs=5, history=0.7)
puck = _shared("tests.support.tasks:Puck", num_envs=12, history=1.0)
arm = _shared(lambda: importlib.import_module("tests.support.tasks").bare_arm(), num_envs=4)
pile = _shared("pile", num_envs=3, history=4.0)


@pytest.fixture(scope="session")
def yard():
    return importlib.import_module("tests.support.scenes").yard()


@pytest.fixture
def show(monkeypatch, tmp_path_factory):
    """Opens a source in a window with no renderer."""
    from tests.support.windowless import Windowless

    # ImGui leaves its settings in the working folder.
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    opened = []

    def open_(*arguments, **options):
        while opened:
            opened.pop().close()
        opened.append(Windowless(*arguments, **options))
        return opened[-1]

    yield open_
    for window in opened:
        window.close()
    (pathlib.Path.home() / ".mujoco.ini").unlink(missing_ok=True)


@pytest.fixture
def own_checks(monkeypatch):
    """Lets a test register checks that no other test sees."""
    from batchstudio.analysis.checks import registry

    registry.registered()
    monkeypatch.setattr(registry, "_checks", dict(registry._checks))
