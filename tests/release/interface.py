"""Describes the interface of whichever gpuherd Python imports, and compares two descriptions of a function.

As a program it reads `{module: [name, ...]}` and prints what it finds under those names, both as JSON.
"""

import ast
import importlib
import inspect
import json
import sys

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def defined_names(source):
    """The public names that a module defines or lists in `__all__`, leaving out those that it only imports."""
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            parts = [part for target in getattr(node, "targets", None) or [node.target] for part in ast.walk(target)]
            bound = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
            names += ast.literal_eval(node.value) if bound == ["__all__"] else bound
    return [name for name in names if not name.startswith("_")]


def parameters(thing):
    """`[name, kind, has a default]` for each parameter of a function or class; None for anything else."""
    if not (callable(thing) and (inspect.isroutine(thing) or inspect.isclass(thing))):
        return None
    try:
        found = inspect.signature(thing).parameters.values()
    except ValueError:  # A class whose constructor is built in.
        return None
    return [[each.name, each.kind.name, each.default is not each.empty] for each in found]


def incompatibilities(old, new):
    """The ways in which a call that fitted the `old` parameters may not fit the `new` ones."""
    now = {name: (index, kind, optional) for index, (name, kind, optional) in enumerate(new)}
    for index, (name, kind, optional) in enumerate(old):
        if kind in VARIADIC:
            places = [place for place, each, _ in now.values() if each == kind]
            if not places or (kind == "VAR_POSITIONAL" and places != [index]):
                yield f"*{name} has gone or moved"
        elif name not in now:
            yield f"{name} has gone"
        elif kind in BY_POSITION and now[name][0] != index:
            yield f"{name} has moved"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is passed in another way"
        elif optional and not now[name][2]:
            yield f"{name} has lost its default"
    for name, kind, optional in new:
        if not optional and kind not in VARIADIC and name not in [each[0] for each in old]:
            yield f"{name} is new and has no default"


def _members(kind):
    """The public methods, properties and fields that gpuherd's own code gives a class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("gpuherd")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    return [name for name in names if not name.startswith("_")]


def _library(names):
    found = {}
    for path, public in names.items():
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            continue
        found[path] = None
        for name in filter(lambda name: hasattr(module, name), public):
            thing = getattr(module, name)
            found[f"{path}:{name}"] = parameters(thing)
            for member in _members(thing) if inspect.isclass(thing) else ():
                found[f"{path}:{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def _tasks():
    """Those that a generated fabfile gets, with their arguments."""
    from invoke import Task

    fabfile = {}
    exec("from gpuherd.provision.tasks import *", fabfile)
    return {
        task.name: {
            "positional": list(task.positional),
            "flags": {
                flag: {"takes_value": argument.takes_value, "repeats": argument.kind is list}
                for argument in task.get_arguments(ignore_unknown_help=True)
                for flag in argument.names
            },
        }
        for task in fabfile.values()
        if isinstance(task, Task)
    }


def describe(names):
    import gpuherd.agent
    from gpuherd.core.spec import PRESETS, ClusterSpec
    from gpuherd.provision.workload import bundled, load

    workloads = {name: load(str(folder)) for name, folder in bundled().items()}
    return {
        "source": gpuherd.agent.__file__,
        "library": _library(names),
        "tasks": _tasks(),
        "config": [field.alias for field in ClusterSpec.model_fields.values()],
        "presets": list(PRESETS),
        "workloads": {name: [*workload.vars, *workload.inputs] for name, workload in workloads.items()},
    }


if __name__ == "__main__":
    json.dump(describe(json.load(sys.stdin)), sys.stdout)
