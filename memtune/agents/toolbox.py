"""The functions that a model may call: those that the user names, and an environment's methods. Nothing else is ever run."""

import copy
import functools
import inspect
import json
import types
from collections.abc import Callable, Mapping
from typing import Any

from memtune.agents.settings import AgentSettings
from memtune.config.functions import UserCode, function_name
from memtune.data.chat.call_syntax import Call
from memtune.data.tokens.prompts import Prompt
from memtune.errors import UserError, first_line, listing, with_its_line
from memtune.runtime.calls import Outcome
from memtune.scoring.scoring import MetricFailed

_NOT_TOOLS = ("reset", "get_reward")
_JSON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}


class BadCall(Exception):
    """The model has asked for something that cannot be run. The message is for the model."""


def _schema(name: str, function: Callable[..., Any], setting: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"{setting}: {name} cannot be described to the model. {first_line(error).rstrip('.')}. A tool needs a type hint for "
            "each argument, and a docstring that explains each under `Args:`."
        ) from error
    schema["function"]["name"] = name
    return schema


def _methods(environment: type) -> dict[str, Callable[..., Any]]:
    """The public methods, without their `self`. No instance is made yet, since that may connect to a server."""
    methods: dict[str, Callable[..., Any]] = {}
    for name, member in inspect.getmembers(environment, inspect.isroutine):
        if not name.startswith("_") and name not in _NOT_TOOLS:
            takes_self = inspect.isfunction(inspect.getattr_static(environment, name))
            methods[name] = types.MethodType(member, environment) if takes_self else member
    return methods


def _check_types(arguments: Mapping[str, Any], schema: dict[str, Any]) -> None:
    """Python would not, and `"2" * 3` gives a wrong result where it should give an error."""
    described = schema["function"]["parameters"]["properties"]
    for name, value in arguments.items():
        if name not in described:  # as one that a function takes only through `**`
            raise BadCall(f"There is no argument '{name}'.")
        kind = described[name].get("type")
        if value is None and described[name].get("nullable"):
            continue
        if isinstance(kind, str) and not isinstance(value, _JSON_TYPES.get(kind, object)):
            raise BadCall(f"The argument '{name}' must be of the type {kind}.")


def result_text(outcome: Outcome) -> str:
    """What the model is told of a call: a text as it is, and a structure or an error as JSON."""
    value = outcome.value
    if error := outcome.error:
        value = {"error": str(error) if isinstance(error, BadCall) else f"{type(error).__name__}: {error}"}
    try:
        return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    except (TypeError, ValueError):  # JSON has only texts as keys
        return str(value)


class Toolbox:
    def __init__(self, settings: AgentSettings, code: UserCode) -> None:
        self.settings, self._key = settings, f"{settings.section}.environment"
        tools_key = f"{settings.section}.tools"
        named = [(function_name(reference), code.load(reference, tools_key), tools_key) for reference in settings.tools]
        self._functions = {name: function for name, function, _ in named}
        self.environment: Any = code.load(settings.environment, self._key) if settings.environment else None
        if self.environment:
            if not (inspect.isclass(self.environment) and callable(getattr(self.environment, "reset", None))):
                raise UserError(f"{self._key} must be a class with a method `reset(self, **row)`.")
            named += [(name, method, self._key) for name, method in _methods(self.environment).items()]
        self._schemas: dict[str, dict[str, Any]] = {}
        for name, function, setting in named:
            if name in self._schemas:
                raise UserError(f"{setting}: two tools are called '{name}'. Give one another name.")
            self._schemas[name] = _schema(name, function, setting)
        self._instances: list[Any] = []

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return list(self._schemas.values())

    @property
    def has_reward(self) -> bool:
        return hasattr(self.environment, "get_reward")

    def failure(self, method: str, where: str, error: BaseException) -> MetricFailed:
        return MetricFailed(f"{self._key}: on {where or 'this question'}, {method} raised {with_its_line(error)}.")

    def environments(self, count: int, where: str) -> list[Any]:
        """An instance for each episode, or None for each. As in TRL they serve again in later steps, each time after a `reset`."""
        while self.environment and len(self._instances) < count:
            try:
                self._instances.append(self.environment())
            except Exception as error:
                raise self.failure("__init__", where, error) from error
        return self._instances[:count] if self.environment else [None] * count

    def bound_reset(self, environment: Any, prompt: Prompt) -> Callable[[], Any]:
        """The call of `reset`, with those of the row's columns that it takes."""
        row, parameters = copy.deepcopy(dict(prompt.columns or {})), inspect.signature(environment.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        try:
            inspect.signature(environment.reset).bind(**row)
        except TypeError as error:
            raise MetricFailed(
                f"{self._key}: `reset` cannot be given {prompt.where or 'a question alone'}: {error}. It needs rows with that "
                "column, which `generate` takes as --input FILE."
            ) from error
        return functools.partial(environment.reset, **row)

    def bound(self, call: Call, environment: Any) -> Callable[[], Any]:
        """The call, ready to be made. Raises `BadCall`."""
        name, arguments = call["name"], call["arguments"]
        if name not in self._schemas:
            raise BadCall(f"There is no tool '{name}'. The tools are: {listing(self._schemas) or 'none'}.")
        function = self._functions.get(name) or getattr(environment, name)
        if not isinstance(arguments, dict):
            raise BadCall("The arguments must be an object.")
        _check_types(arguments, self._schemas[name])
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise BadCall(f"The arguments do not suit {name}: {error}.") from error
        return functools.partial(function, **arguments)
