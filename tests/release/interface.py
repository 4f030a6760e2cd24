"""Prints, as JSON, what users can type with whichever gpuherd Python imports: tasks, config keys and workloads."""

import json
import sys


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


def describe():
    import gpuherd.agent
    from gpuherd.core.spec import PRESETS, ClusterSpec

    try:
        from gpuherd.provision.workload.definition import bundled, load
    except ModuleNotFoundError:  # In 72560d2 `workload` is one module.
        from gpuherd.provision.workload import bundled, load

    workloads = {name: load(str(folder)) for name, folder in bundled().items()}
    return {
        "source": gpuherd.agent.__file__,
        "tasks": _tasks(),
        "config": [field.alias for field in ClusterSpec.model_fields.values()],
        "presets": list(PRESETS),
        "workloads": {name: [*workload.vars, *workload.inputs] for name, workload in workloads.items()},
    }


if __name__ == "__main__":
    json.dump(describe(), sys.stdout)
