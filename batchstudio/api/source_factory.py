"""Makes a window's batches: the first one, one for each model that is loaded, and branches."""

from collections.abc import Mapping
from typing import Any

import mujoco

from batchstudio import errors
from batchstudio.api import branching
from batchstudio.api.simulation import Simulation
from batchstudio.history.history import History, store_of
from batchstudio.history.model import model_files
from batchstudio.history.store import Store
from batchstudio.link.clips import ClipStore
from batchstudio.link.remote import RemoteStore
from batchstudio.rl.tasks import task_loader
from batchstudio.viewer.batch_factory import BatchFactory, Run


class SourceFactory(BatchFactory):
    """The `BatchFactory` for a simulation or a history.

    When the window rebuilds the batch, the `Simulation` that was given switches to the new one.
    """

    def __init__(self, source: Simulation | History | None, **options: Any) -> None:
        """Takes the source to show, and the arguments of `Simulation` as `options`.

        If `source` is None, `first` makes a simulation from `options`. The window calls it only if
        no plugin brings a scene.
        """
        if not isinstance(source, Simulation | History) and (source is not None or not options):
            raise errors.Error(f"Give a Simulation or a History, not {type(source).__name__}.")
        if isinstance(source, History):
            # A model that cannot be loaded is refused before a window opens.
            store_of(source).origin.models.of(source.env_ids[0])
            store = store_of(source)
            if isinstance(store, RemoteStore):
                source = History(ClipStore(store))
        self._source = source
        self._options = source._arguments if isinstance(source, Simulation) else options
        self.path = task_loader.model_file(self._options.get("task"))
        self.title = "scene" if source is None else self.first().store.origin.task

    def first(self) -> Run:
        source = self._source = self._source or Simulation(**self._options)
        if isinstance(source, History):
            return Run(store_of(source), None)
        return Run(source._batch.store, source._batch)

    def rebuilt(self, model: mujoco.MjModel, path: str) -> Run:
        source, options = self._source, dict(self._options)
        if isinstance(source, Simulation):
            task = source._batch.task
            if not task.bare or path != self.path:
                # The other options belong to the task or model that is being replaced.
                kept = "num_envs", "history", "seed", "devices"
                options = {key: value for key, value in options.items() if key in kept}
                if self._options.get("policy") == "random":
                    options["policy"] = "random"
            options["backend"] = task.engine.name
        model_files.remember(model, None if path.lower().endswith(".mjb") else path)
        made = Simulation(**options | {"task": model})
        self._options, self.path = {**made._arguments, "task": path or model}, path
        if isinstance(source, Simulation):
            source._take(made._batch, self._options)
        else:
            self._source = made
        return self.first()

    def branched(self, store: Store, arguments: Mapping[str, Any]) -> Run:
        batch = branching.branch(History(store), **arguments)._batch
        return Run(batch.store, batch)
