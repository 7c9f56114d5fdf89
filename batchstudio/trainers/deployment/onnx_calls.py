"""The adapter of onnxruntime. It follows `InferenceSession.run`."""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from batchstudio.trainers.deployment.script import CalledNetwork, Script, path_of


def patch(module: ModuleType, script: Script) -> None:
    session_class = module.InferenceSession
    initialise, run = session_class.__init__, session_class.run
    files: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()

    @functools.wraps(initialise)
    def initialise_and_note(
        self: object, path_or_bytes: object, *more: Any, **options: Any
    ) -> None:
        initialise(self, path_or_bytes, *more, **options)
        files[self] = path_of(path_or_bytes)

    @functools.wraps(run)
    def run_and_note(
        self: Any,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        *more: Any,
        **options: Any,
    ) -> Sequence[object]:
        def network() -> CalledNetwork:
            file = files.get(self)
            label = os.path.basename(file) if file else "an ONNX model"
            return CalledNetwork(file or str(id(self)), label, file)

        def inputs() -> dict[str, object]:
            return {
                name: value.numpy() if isinstance(value, module.OrtValue) else value  # pyright: ignore[reportAttributeAccessIssue]
                for name, value in input_feed.items()
            }

        def outputs(results: Sequence[object]) -> dict[str, object]:
            names = output_names or [each.name for each in self.get_outputs()]
            return dict(zip(names, results, strict=True))

        call = functools.partial(run, self, output_names, input_feed, *more, **options)
        return script.follow(call, network, inputs, outputs)

    session_class.__init__, session_class.run = initialise_and_note, run_and_note
