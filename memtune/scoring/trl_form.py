"""Reward functions as TRL's users write them: `f(prompts, completions, completion_ids, **columns)`, with a list for each."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from memtune.data.chat.replies import Reply
from memtune.data.tokens.prompts import Prompt

_ABOUT_ANSWERS = ("prompts", "completions", "completion_ids", "environments")
_ABOUT_THE_RUN = ("trainer_state", "log_extra", "log_metric")
BOTH_FORMS = (
    "A reward takes (answer, row) and returns a number, or as in TRL takes (prompts, completions, **columns) and returns "
    "a number for each completion."
)


def _takes_any(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def is_in_trl_form(signature: inspect.Signature) -> bool:
    names = signature.parameters.keys()
    takes_only_keywords = len(names) == 1 and _takes_any(signature)
    return takes_only_keywords or (bool(names & set(_ABOUT_ANSWERS)) and "row" not in names)


def missing_arguments(function: Callable[..., Any], columns: Collection[str], has_environments: bool) -> list[str]:
    given = {*_ABOUT_ANSWERS, *_ABOUT_THE_RUN, *columns} - (set() if has_environments else {"environments"})
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and name not in given
    ]


def _prompt_and_completion(prompt: Prompt, answer: Reply) -> tuple[Any, Any]:
    """They are texts where the row's `prompt` is a text and there are no tools, and otherwise lists of messages."""
    if answer.messages is not None:
        return answer.messages[: answer.prompt_turns], answer.messages[answer.prompt_turns :]
    given = prompt.row.get("prompt")
    if isinstance(given, str) or prompt.dialogue is None:
        return given if isinstance(given, str) else prompt.question, str(answer)
    asked = given if isinstance(given, list) else prompt.dialogue.asked()
    return asked, [{"role": "assistant", "content": str(answer)}]


def arguments_for(
    function: Callable[..., Any],
    prompts: Sequence[Prompt],
    answers: Sequence[Reply],
    columns: Collection[str],
    about_the_run: Mapping[str, Any],
) -> dict[str, Any]:
    """The keyword arguments for one call, as far as the function takes them. A row that lacks one of `columns` has None there."""
    asked, completions = map(list, zip(*map(_prompt_and_completion, prompts, answers), strict=True))
    rows = [{**prompt.row, **(prompt.columns or {})} for prompt in prompts]
    arguments: dict[str, Any] = {name: [row.get(name) for row in rows] for name in columns}
    arguments |= {"prompts": asked, "completions": completions, **about_the_run}
    arguments["completion_ids"] = [list(answer.ids) for answer in answers]
    if answers[0].environment is not None:
        arguments["environments"] = [answer.environment for answer in answers]
    signature = inspect.signature(function)
    return {name: value for name, value in arguments.items() if _takes_any(signature) or name in signature.parameters}
