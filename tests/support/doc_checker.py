"""Finds what a page of the docs shows but the project does not have. It runs none of its code."""

import ast
import builtins
import contextlib
import functools
import inspect
import pkgutil
import re
import shlex
from typing import NamedTuple

import batchstudio as bs
from batchstudio import cli
from batchstudio.cli import arguments
from tests.support import source_code
from tests.support.running import ROOT

BLOCK = re.compile(r"^ *```(\w*)\n(.*?)```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w=-])--[a-z][\w-]+")
# A variable or an attribute with one of these names stands for an object of that class.
VARIABLES = ("sim", "history", "frame", "probe", "run", "hit", "finding", "canvas", "comparison")
# What the docs show of other programs, and our code has no reason to name.
OF_OTHER_PROGRAMS = {"--samples_per_plugin", "AsyncVectorEnv", "SolverMuJoCo"}
# Those of `make faults`.
OF_OTHER_PROGRAMS |= {"--half", "--cache", "--score-only", "--policies", "--menagerie"}
OF_OTHER_PROGRAMS |= {"--verbose", "--rings"}


def mistakes(text, page=ROOT / "docs" / "page.md"):
    """Returns a sentence for each name, keyword, flag, path and link that does not exist."""
    prose, blocks = BLOCK.sub("", text), BLOCK.findall(text)
    code = "".join(block for _, block in blocks)
    found = [*_links(prose, text, page), *_flags(prose, cli._COMMANDS)]
    python = _PythonChecker()
    for language, block in blocks:
        if language == "sh":
            found += _shell(block)
        elif language in ("py", "python"):
            python.visit(_parse(block))
    for span in re.findall(r"`([^`]+)`", prose):
        span = " ".join(span.split())
        found += [*_command(span), *_path(span, code), *_inline_python(span, python, code)]
    return list(dict.fromkeys(found + python.mistakes))


def _links(prose, text, page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        path = page.parent / target
        if not path.exists():
            yield f"no file {target}"
        elif anchor:
            linked = BLOCK.sub("", path.read_text() if target else text)
            titles = re.findall(r"^#+ (.*)", linked.lower(), re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]:
                yield f"no heading {target}#{anchor}"


@functools.cache
def _flags_of(command):
    parser = arguments.Parser(command, dict.fromkeys(cli._COMMANDS, ""))
    cli._COMMANDS[command].add_options(parser)
    return set(parser._option_string_actions)


def _flags(text, commands):
    for flag in set(FLAG.findall(text)) - OF_OTHER_PROGRAMS:
        if not any(flag.replace("_", "-") in _flags_of(command) for command in commands):
            yield f"no flag {flag}"


def _shell(block):
    """Gives each line of ours to the real parser. A flag in its comment must be that command's."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for path in re.findall(r"\bexamples/[\w/.]+", line):
            yield from _path(path, "")
        if match := re.search(r"(?:^|'&&' |\w=\S+ )batchstudio(?: (.*))?$", shlex.join(words)):
            try:
                command, _ = cli.parse(shlex.split(match[1] or ""))
            except bs.Error as error:
                yield f"{shlex.join(words)}: {error}"
            else:
                yield from _flags(line.partition(" #")[2], [command])


def _command(span):
    """Checks a command in a sentence, which may leave out arguments or have placeholders."""
    prefix, name = re.match(r"(batchstudio )?([a-z]+(?= |$))?", span).groups()
    if name in cli._COMMANDS:
        yield from _flags(span.partition(" -- ")[0], [name])
    elif prefix and name and "..." not in span:
        yield f"no command {name}"


def _path(span, code):
    """Checks a source file or a folder. One that the page's code names is the user's own."""
    if not re.fullmatch(r"[a-z_.][\w.-]*(/[\w.-]+)*/?", span):
        return
    top = span.partition("/")[0]
    if span.endswith((".py", ".js", ".md")) and span not in code:
        if not any(str(path).endswith(f"/{span}") for path in source_code.files()):
            yield f"no file {span}"
    elif "/" in span and top != "batchstudio":
        for folder in (ROOT, source_code.PACKAGE):
            if (folder / top).is_dir() and not (folder / span).exists():
                yield f"no path {span}"


def _parse(code):
    """Parses Python in the docs' notation: `order=` has any value, and `...` any arguments."""
    code = re.sub(r"(?<=\w)=(?=[,)]|$)", "=...", code)
    return ast.parse(inspect.cleandoc("\n" + re.sub(r", \.\.\.(?=\))", "", code)))


def _inline_python(span, python, code):
    try:
        (statement,) = _parse(span.removeprefix("@")).body
    except (SyntaxError, ValueError):
        return
    known = source_code.words() | OF_OTHER_PROGRAMS | set(re.findall(r"\w+", code))
    match statement:
        case ast.Expr(ast.Name(name)) if re.fullmatch(r"([A-Z][a-z]+[A-Z]*)+", name):
            if name not in known and not hasattr(builtins, name):
                yield f"no name {name}"
        case ast.Assign([ast.Name(name)]) if name.islower():
            if name not in (_public_parameters() if span.endswith("=") else known):
                yield f"no keyword {name}="
        case ast.Expr(ast.Call(ast.Name(name)) as call) if name not in source_code.classes():
            # The tables list methods without their object, so any of that name may fit.
            # One that the user writes, such as a task's `step`, has positional arguments of its own.
            call.args = []
            if name not in known:
                yield f"no function {name}"
            misfits = [_misfit(each, call) for each in _public_callables().get(name, ())]
            if misfits and all(misfits):
                yield misfits[0]
        case ast.Expr(ast.Attribute(attr="py" | "js" | "md" | "json" | "zarr" | "zip")):
            pass
        case _:
            python.visit(statement)


@functools.cache
def _public_callables():
    """Returns the public classes, functions and methods that have each name."""
    found = {}
    values = [getattr(bs, name) for name in dir(bs)]
    values += [getattr(bs.overlays, name) for name in bs.overlays.__all__]
    for value in filter(callable, values):
        found.setdefault(value.__name__, []).append(value)
        for name, member in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_"):
                found.setdefault(name, []).append(_bound(member))
    return found


@functools.cache
def _public_parameters():
    names = set()
    for functions in _public_callables().values():
        for function in functions:
            # An exception has no signature.
            with contextlib.suppress(ValueError):
                names.update(inspect.signature(function).parameters)
    return names


def _bound(method):
    return method.__get__(object())


def _misfit(function, call):
    """Returns why a function would refuse a call's arguments, or None if it would not."""
    keywords = {each.arg: None for each in call.keywords if each.arg}
    try:
        bound = inspect.signature(function).bind_partial(*call.args, **keywords)
        if function is bs.watch:
            # It passes its other options on.
            inspect.signature(bs.Probe).bind_partial(**bound.arguments.get("options", {}))
    except TypeError as error:
        return f"{function.__name__}: {error}"


def _class_named(name):
    modules = source_code.classes().get(name)
    return modules and getattr(pkgutil.resolve_name(modules[0]), name, None)


@functools.cache
def _members(cls):
    """Returns the names of a class's members, with its fields and what it assigns to `self`."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("batchstudio")]
    source = "".join(map(inspect.getsource, ours))
    fields = [name for each in ours for name in inspect.get_annotations(each)]
    return {*dir(cls), *fields, *re.findall(r"\bself\.(\w+)", source)}


class _Instance(NamedTuple):
    cls: type


def _instance(annotation):
    """Returns an instance of the class of ours that an annotation names, if it names one."""
    if inspect.isclass(annotation):
        annotation = annotation.__name__
    cls = _class_named(str(annotation))
    return _Instance(cls) if cls else None


def _by_convention(name):
    if name in VARIABLES:
        return _instance("Simulation" if name == "sim" else name.capitalize())


class _PythonChecker(ast.NodeVisitor):
    """Follows names from `bs` through attributes and calls.

    Visiting an expression returns the module, class or function of ours that it is, an `_Instance`,
    or None for anything else.
    """

    def __init__(self):
        self.mistakes = []
        self._names = {"bs": bs}

    def visit_Name(self, node):
        if node.id in self._names:
            return self._names[node.id]
        return _by_convention(node.id) or _class_named(node.id)

    def visit_Assign(self, node):
        value = self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            if isinstance(target, ast.Name) and value is not None:
                self._names[target.id] = value

    def visit_ClassDef(self, node):
        self.generic_visit(node)
        self._names[node.name] = None

    def visit_ImportFrom(self, node):
        for alias in node.names:
            value = None
            if node.module.partition(".")[0] == "batchstudio":
                value = self._resolve(f"{node.module}.{alias.name}")
            self._names[alias.asname or alias.name] = value

    def visit_Attribute(self, node):
        # `batchstudio.x` alone may be an entry point, or a scope in a profile.
        if re.fullmatch(r"batchstudio(\.\w+){2,}", dotted := ast.unparse(node)):
            return self._resolve(dotted)
        owner = self.visit(node.value)
        if inspect.ismodule(owner):
            # Whatever has been imported is an attribute of the package, but not a public one.
            if node.attr in (dir(owner) if owner is bs else vars(owner)):
                return getattr(owner, node.attr)
            self.mistakes.append(f"no name {dotted}")
        elif isinstance(owner, _Instance | type):
            cls = owner.cls if isinstance(owner, _Instance) else owner
            if node.attr not in _members(cls):
                self.mistakes.append(f"no member {cls.__name__}.{node.attr}")
            member = inspect.getattr_static(cls, node.attr, None)
            if inspect.isfunction(member):
                return _bound(member)
            if isinstance(member, property):
                return _instance(inspect.signature(member.fget).return_annotation)
        return _by_convention(node.attr) if owner is not None or node.attr == "history" else None

    def visit_Call(self, node):
        function = self.visit(node.func)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        if not callable(function) or function is bs.Error:
            return None
        if misfit := _misfit(function, node):
            self.mistakes.append(misfit)
        if inspect.isclass(function):
            return _Instance(function)
        return _instance(inspect.signature(function).return_annotation)

    def _resolve(self, dotted):
        try:
            return pkgutil.resolve_name(dotted)
        except (ImportError, AttributeError):
            self.mistakes.append(f"no name {dotted}")
