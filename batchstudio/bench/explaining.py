"""How long `explain` takes for a large batch, and for a long run."""

import tempfile
import time
from collections.abc import Callable, Iterator

from batchstudio.analysis.history import History
from batchstudio.api.probe import Probe
from batchstudio.api.runs import Run
from batchstudio.bench.harness import Figure, Workload
from batchstudio.history.schema.channels import AFTER_RESET

_BUDGET_SECONDS = 20.0
_ENVS, _ROWS, _CLIPS, _LOG_EVERY = 4096, 250, 100, 64
_OF_THE_PROBE = "health", "episode_reward", "episode_step", *AFTER_RESET


def measure_explain(workload: Workload) -> Iterator[Figure]:
    store = workload.tiled(_ROWS, _ENVS)
    seconds = store and _seconds(History(store).explain)
    what = f"explain of {_ENVS:,} envs by {_ROWS} steps / the budget"
    yield Figure("explain_batch", what, seconds, _BUDGET_SECONDS, "s", at_most=1)
    with tempfile.TemporaryDirectory() as folder:
        _log(workload.sim.history, folder)
        what = f"explain of a run of {len(Run(folder).clips)} clips / the budget"
        seconds = _seconds(Run(folder).explain)
    yield Figure("explain_run", what, seconds, _BUDGET_SECONDS, "s", at_most=1)


def _seconds(call: Callable[[], object]) -> float:
    """Times the first call, with its compiles, since that is the one that a user waits for."""
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _log(history: History, folder: str) -> None:
    """Writes a run that repeats a simulation's rows."""
    names = [name for name in history.channels if name not in _OF_THE_PROBE]
    table = {name: history.read(name)[1:] for name in names}
    options = {"dt": history.dt, "log": folder, "log_every": _LOG_EVERY}
    with Probe(history.store.origin.models.nominal, f"{folder}/probe", **options) as probe:
        for step in range(_CLIPS * _LOG_EVERY):
            probe.record({name: each[step % len(each)] for name, each in table.items()})
