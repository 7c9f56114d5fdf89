"""Every use of MuJoCo Playground's private names. A user's own `Env` may have them too."""

import ast
import contextlib
import importlib.util
import os
import pathlib
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import mujoco

from batchstudio.base import patching
from batchstudio.history.model import model_files

if TYPE_CHECKING:
    from mujoco import mjx

    from batchstudio.base.env import Env

_SUITES = ("dm_control_suite", "locomotion", "manipulation")


def task_names() -> dict[str, tuple[str, ...]]:
    """Returns Playground's tasks by suite, or nothing if it is not installed.

    Importing Playground loads JAX and Warp. So until it is imported, they are read from its source.
    """
    spec = importlib.util.find_spec("mujoco_playground")
    if spec is None:
        return {}
    if spec.name not in sys.modules and spec.origin:
        with contextlib.suppress(OSError, LookupError):
            folder = pathlib.Path(spec.origin).with_name("_src")
            return {suite: _names_in(folder / suite / "__init__.py") for suite in _SUITES}
    playground = importlib.import_module(spec.name)
    return {suite: getattr(playground, suite).ALL_ENVS for suite in _SUITES}


def _names_in(source: pathlib.Path) -> tuple[str, ...]:
    """Returns the keys of a suite's `_envs`. Raises `LookupError` if it has another form."""
    for statement in ast.parse(source.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name("_envs")], ast.Dict(keys)):
                names = tuple(str(key.value) for key in keys if isinstance(key, ast.Constant))
                if len(names) == len(keys):
                    return names
    raise LookupError(source)


def can_swap_model(env: "Env") -> bool:
    """Returns whether the task keeps its model in `_mjx_model`, where it can be replaced."""
    return hasattr(_unwrapped(env), "_mjx_model")


@contextlib.contextmanager
def swapped_model(env: "Env", model: "mjx.Model") -> Iterator[None]:
    """Makes the task step another model inside a `with` block, as Playground's wrapper does.

    The task and its wrappers may also keep the model under other names, such as `mjx_model`.
    """
    inner = _unwrapped(env)
    nominal = inner._mjx_model
    aliases = [
        (vars(layer), name)
        for layer in _layers(env)
        for name, value in getattr(layer, "__dict__", {}).items()
        if value is nominal
    ]

    def put(value: "mjx.Model") -> None:
        inner._mjx_model = value
        for attributes, name in aliases:
            attributes[name] = value

    put(model)
    try:
        yield
    finally:
        put(nominal)


def kept_model(env: "Env") -> contextlib.AbstractContextManager[None]:
    """Returns a context after which the task has its present model again, whatever it has set."""
    return (
        swapped_model(env, _unwrapped(env)._mjx_model)
        if can_swap_model(env)
        else contextlib.nullcontext()
    )


def with_old_clip(env: "Env") -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Playground's tasks can call `jnp.clip(a_max=)`, as some do."""
    if not any(
        each.__module__.startswith("mujoco_playground.") for each in type(_unwrapped(env)).__mro__
    ):
        return contextlib.nullcontext()
    jnp = sys.modules["jax.numpy"]
    clip = jnp.clip

    def old_clip(*arguments: object, **options: object) -> object:
        return clip(*arguments, **{name.removeprefix("a_"): v for name, v in options.items()})

    return patching.on_this_thread(jnp, "clip", old_clip)


def episode_length(env: "Env") -> int | None:
    """Returns the episode length in the task's config, if it has one."""
    return getattr(getattr(env, "_config", None), "episode_length", None)


def name_and_settings(env: "Env") -> tuple[str, dict[str, object]]:
    """Returns a task's name in Playground's registry, or else that of its class, and its config."""
    task = _unwrapped(env)
    suites = [sys.modules.get(f"mujoco_playground._src.{name}") for name in _SUITES]
    makers = {name: make for suite in suites for name, make in getattr(suite, "_envs", {}).items()}
    names = [name for name, make in makers.items() if getattr(make, "func", make) is type(task)]
    if len(names) > 1:
        names = [
            name for name in names if _has_options(task, getattr(makers[name], "keywords", {}))
        ]
    config = getattr(getattr(task, "_config", None), "to_dict", dict)()
    return names[0] if len(names) == 1 else type(task).__name__, config


def _has_options(task: "Env", options: Mapping[str, object]) -> bool:
    """Returns whether a task was made with some arguments. It keeps only traces of them."""
    attributes = vars(task)
    methods = " ".join(
        getattr(each, "__name__", "") for each in attributes.values() if callable(each)
    )
    numbers = [each for each in attributes.values() if isinstance(each, float)]

    def has(name: str, value: object) -> bool:
        if isinstance(value, str):
            return value in str(getattr(task, "xml_path", ""))
        if name == "sparse" and "_margin" in attributes:
            return value == (attributes["_margin"] == 0)
        if isinstance(value, bool):
            return value == (name.removesuffix("ping") in methods)
        return attributes[f"_{name}"] == value if f"_{name}" in attributes else value in numbers

    return all(has(*option) for option in options.items())


def remember_model_source(env: "Env") -> None:
    """Records where the task's model came from, so that a recording can keep its source."""
    path = os.fsencode(str(getattr(env, "xml_path", "")))
    assets = getattr(env, "_model_assets", None)
    if path:
        given = {"assets": assets} if assets else {}
        model_files.remember(env.mj_model, lambda _: mujoco.MjSpec.from_file(path, **given))


def randomised_model(attributes: Mapping[str, Any]) -> "tuple[mjx.Model, mjx.Model] | None":
    """Returns `(batched model, in_axes)` from the attributes of a trainer's wrappers, if any."""
    # The second name is that of Brax's own wrapper.
    batched = attributes.get("_mjx_model_v", attributes.get("_sys_v"))
    return None if batched is None else (batched, attributes["_in_axes"])


def menagerie_path() -> pathlib.Path:
    """Returns the folder into which Playground downloads the meshes of MuJoCo Menagerie."""
    from mujoco_playground._src import mjx_env

    return pathlib.Path(mjx_env.MENAGERIE_PATH)


def _unwrapped(env: "Env") -> Any:
    """Returns the innermost task. A wrapper's `unwrapped` may be another wrapper, or itself."""
    chain: list[Any] = [env]
    while True:
        inner = getattr(chain[-1], "unwrapped", chain[-1])
        if any(inner is each for each in chain):
            return chain[-1]
        chain.append(inner)


def _layers(env: "Env") -> list[Any]:
    """Returns the task and every task that it wraps, each once."""
    layers: list[Any] = [env]
    for layer in layers:
        for value in (_unwrapped(layer), *getattr(layer, "__dict__", {}).values()):
            is_task = hasattr(value, "step") and hasattr(value, "mjx_model")
            if is_task and not any(value is each for each in layers):
                layers.append(value)
    return layers
