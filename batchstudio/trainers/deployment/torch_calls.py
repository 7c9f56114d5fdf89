"""The adapter of PyTorch. It follows the calls of modules, and of TorchScript's methods."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.trainers.deployment.script import CalledNetwork, Script, path_of

# So many of a tensor's first numbers tell which file a module's weights have come from.
_SAMPLE = 16


def patch(module: ModuleType, script: Script) -> None:
    calls = _TorchCalls(script)
    base, method_class = module.nn.Module, module.ScriptMethod
    call_module, call_method = base.__call__, method_class.__call__

    @functools.wraps(call_module)
    def call_module_and_note(self: Any, /, *arguments: object, **options: object) -> object:
        # A module of TorchScript goes on to call its method.
        if isinstance(self, torch.jit.ScriptModule) or _is_being_compiled():
            return call_module(self, *arguments, **options)
        return calls.follow(call_module, self, arguments, options)

    def call_method_and_note(self: Any, /, *arguments: object, **options: object) -> object:
        if _is_being_compiled():
            return call_method(self, *arguments, **options)
        return calls.follow(call_method, self, arguments, options)

    def wrap_forward(cls: type) -> None:
        if inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = _Forward(forward, calls)

    def init_subclass(cls: type, **options: object) -> None:
        super(base, cls).__init_subclass__(**options)
        wrap_forward(cls)

    base.__call__, method_class.__call__ = call_module_and_note, call_method_and_note
    base.__init_subclass__ = classmethod(init_subclass)
    for each in set(_subclasses(base)):
        wrap_forward(each)
    module.jit.load = calls.noting_file(module.jit.load)
    vars(module)["load"] = calls.noting_file(module.load)


class _TorchCalls:
    """Describes the calls to the script, and remembers which files have been loaded."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._script_files: dict[int, str] = {}
        self._weight_files: dict[tuple[float, ...], str] = {}
        self._networks: dict[tuple[int, type], CalledNetwork] = {}

    def follow(
        self,
        function: Callable[..., object],
        owner: Any,
        arguments: Sequence[object],
        options: Mapping[str, object],
    ) -> object:
        """Calls a function of a module or of a `ScriptMethod`."""

        def inputs() -> dict[str, object]:
            names = _argument_names(owner)
            names += [str(index) for index in range(len(names), len(arguments))]
            given = dict(zip(names, arguments, strict=False)) | dict(options)
            # The keys of a single dict of observations are names enough.
            return _arrays(next(iter(given.values())) if len(given) == 1 else given)

        call = functools.partial(function, owner, *arguments, **options)
        return self._script.follow(call, lambda: self._network(owner), inputs, _arrays)

    def noting_file(self, load: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(load)
        def load_and_note(f: object, *arguments: object, **options: object) -> object:
            loaded = load(f, *arguments, **options)
            if file := path_of(f):
                self._script.note(self._note_file, loaded, file)
            return loaded

        return load_and_note

    def _note_file(self, loaded: Any, file: str) -> None:
        if isinstance(loaded, torch.jit.ScriptModule):
            self._script_files |= {hash(each._c): file for each in loaded.modules()}
        else:
            weights = loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded
            self._weight_files |= {_sample(each): file for _, each in _tensors(weights)}

    def _network(self, owner: Any) -> CalledNetwork:
        if isinstance(owner, torch.ScriptMethod):
            file = self._script_files.get(identity := hash(owner.owner))
            label = os.path.basename(file) if file else "a TorchScript module"
            key = f"{file or identity} {owner.owner._type().name()} {owner.name}"
            return CalledNetwork(key, label, file)
        if (key := (id(owner), type(owner))) not in self._networks:
            weights = max(owner.parameters(), key=torch.numel, default=None)
            file = None if weights is None else self._weight_files.get(_sample(weights))
            label = f"the module {type(owner).__name__}"
            self._networks[key] = CalledNetwork(f"{id(owner)} {label}", label, file)
        return self._networks[key]


class _Forward:
    """Takes the place of a class's `forward`, since a script may call that directly.

    PyTorch itself gets the plain function, whose source and globals its compilers read.
    """

    def __init__(self, function: Callable[..., object], calls: _TorchCalls) -> None:
        self._function = function

        @functools.wraps(function)
        def forward(module: object, /, *arguments: object, **options: object) -> object:
            return calls.follow(function, module, arguments, options)

        self._noting = forward

    def __get__(self, module: object, owner: type | None = None) -> Callable[..., object]:
        if module is None:
            return self._function
        if _is_being_compiled():
            return types.MethodType(self._function, module)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_torch = caller.partition(".")[0] == "torch"
        return types.MethodType(self._function if is_torch else self._noting, module)


def _is_being_compiled() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _subclasses(cls: type) -> Iterator[type]:
    for each in type.__subclasses__(cls):
        yield each
        yield from _subclasses(each)


def _argument_names(owner: Any) -> list[str]:
    if isinstance(owner, torch.ScriptMethod):
        return [each.name for each in owner.schema.arguments[1:]]
    code = getattr(inspect.unwrap(type(owner).forward), "__code__", None)
    return list(code.co_varnames[1 : code.co_argcount]) if code else []


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dense tensors in some tuples, lists and dicts, with their paths as names."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_meta:
            yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(each, f"{name}/{key}" if name else str(key))


def _arrays(value: object) -> dict[str, object]:
    # NumPy has no bfloat16.
    return {
        name: (each.detach().float() if each.dtype == torch.bfloat16 else each).numpy(force=True)
        for name, each in _tensors(value)
    }


def _sample(tensor: Any) -> tuple[float, ...]:
    return tuple(tensor.detach().flatten()[:_SAMPLE].tolist())
