"""The tasks that come with onnxgrad, and how one is chosen. Each file here defines one."""

import importlib
import pkgutil
import runpy
from typing import Any

from onnxgrad.errors import OptionError
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.task import Task

TaskType = type[Task[Any]]


def built_in() -> list[TaskType]:
    modules = [f"{__name__}.{entry.name}" for entry in pkgutil.iter_modules(__path__)]
    return [task for name in modules for task in _defined_in(vars(importlib.import_module(name)))]


def named(name: str) -> TaskType:
    """By its name, or by the Python file that defines it."""
    if name.endswith(".py"):
        tasks = _defined_in(runpy.run_path(name))
        if len(tasks) == 1:
            return tasks[0]
        raise OptionError(f"{name!r} must define one Task with a `name`, but has {len(tasks)}.")
    by_name = {task.name: task for task in built_in()}
    by_name["text"] = by_name["chat"]
    if task := by_name.get("-".join(name.lower().replace("_", " ").split())):
        return task
    raise OptionError(f"--task {name!r} is no Python file, and none of: {', '.join(by_name)}.")


def choose(candidates: list[TaskType], source: Source, data: Data) -> TaskType:
    for_model = [task for task in candidates if task.model_kind == source.kind]
    fitting = [task for task in for_model if task.takes(data)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise OptionError(
            f"the data fits {' and '.join(task.name for task in fitting)}. Give --task with one."
        )
    near = [task for task in candidates if task in for_model or task.takes(data)] or candidates
    needs = "".join(f"\n  {t.name}: {t.model_kind.value}, and {t.describe_data()}" for t in near)
    if data.form != "folders" and not data.columns and (fault := data.table.first_fault()):
        needs += f"\n{fault}"
    raise OptionError(
        f"no task fits. The model is {source.describe()}, and the data is {data.describe()}. "
        f"The nearest tasks need:{needs}"
    )


def answering_for(source: Source) -> TaskType:
    for task in built_in():
        if task.model_kind == source.kind and task.answers_for(source):
            return task
    raise OptionError(f"no task fits the model, which is {source.describe()}.")


def _defined_in(namespace: dict[str, Any]) -> list[TaskType]:
    return [
        value
        for value in namespace.values()
        if isinstance(value, type)
        and issubclass(value, Task)
        and value.__module__ == namespace["__name__"]
        and "name" in vars(value)
    ]
