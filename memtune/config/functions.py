"""Functions that a config names, as `my_file.py:function` or `module:function`."""

import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from memtune.config.user_files import run_file
from memtune.errors import UserError, first_line, suggestion


class UserCode:
    """Loads what a config names. Each file is run once, so that the functions in it share its variables."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}

    def _module(self, place: str, setting: str) -> Any:
        path = Path(place).expanduser().absolute()
        if place.endswith(".py") and not path.is_file():
            raise UserError(f"{setting}: the file {place} does not exist (looked from {Path.cwd()}).")
        if os.getcwd() not in sys.path:  # the `memtune` command does not look for modules there by itself
            sys.path.append(os.getcwd())
        try:
            return types.SimpleNamespace(**run_file(path)) if place.endswith(".py") else importlib.import_module(place)
        except Exception as error:
            raise UserError(f"{setting}: cannot load {place}. {type(error).__name__}: {first_line(error)}") from error

    def load(self, reference: str, setting: str) -> Callable[..., Any]:
        place, _, name = with_absolute_path(reference).rpartition(":")
        if not place or not name.isidentifier():
            raise UserError(f"{setting} is '{reference}'. Write my_file.py:function, or module:function.")
        if place not in self._modules:
            self._modules[place] = self._module(reference.rpartition(":")[0], setting)
        module = self._modules[place]
        if place == "__main__" and not hasattr(module, name):
            raise UserError(
                f"{setting} is {name}, of the notebook or script that started the run. Put it in a file and add "
                f"{setting}=FILE.py:{name}, or go without it: {setting}=null."
            )
        if not callable(function := getattr(module, name, None)):
            raise UserError(
                f"{setting}: {reference.rpartition(':')[0]} has no function '{name}'.{suggestion(name, dir(module))}"
            )
        return function


@functools.cache
def code_of_the_run() -> UserCode:
    """A run's data, training and validation all need its tools and rewards. A file may open a database or load a model."""
    return UserCode()


def forget_code() -> None:
    """The next run reads the user's files again."""
    code_of_the_run.cache_clear()


def load_function(reference: str, setting: str) -> Callable[..., Any]:
    """A file is run afresh each time, so that an edit takes effect in a process that has loaded it before."""
    return UserCode().load(reference, setting)


def function_name(reference: str) -> str:
    return reference.rpartition(":")[2]


def with_absolute_path(reference: str) -> str:
    place, _, name = reference.rpartition(":")
    return f"{os.path.abspath(Path(place).expanduser())}:{name}" if place.endswith(".py") else reference


def refuse_taken_names(references: Sequence[str], taken: Sequence[str], setting: str) -> None:
    """A metric's scores go under its function's name, where they would replace another figure of that name."""
    for reference in references:
        if (name := function_name(reference)) in taken:
            raise UserError(f"{setting}: another figure is called '{name}'. Give {reference} another name.")
