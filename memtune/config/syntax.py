"""YAML as people write it: `2e-5` is a number, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from memtune.config.encoding import open_text
from memtune.errors import UserError, first_line


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
# YAML 1.1 reads 010 as eight, and 2026-01-01 as a date. Neither is what a config means.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda loader, node: int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node),
)


def parse(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabbed = any(row.lstrip(" ").startswith("\t") for row in text.splitlines()[line : line + 1])
        fix = "Indent with spaces, not tabs." if tabbed else "Check the indentation, brackets and quotes there."
        raise UserError(f"{where}, line {line + 1}: {error.problem}. {fix}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not YAML: {first_line(error)}.") from error


def read_file(path: Path) -> dict[str, Any]:
    with open_text(lambda: path.open("rb"), str(path)) as file:
        text = file.read()
    # Trailing tabs and no-break spaces come from editors and web pages, and are invisible.
    text = re.sub(r"(?m)[ \t]+$", "", re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda m: " " * len(m[0]), text))
    values = parse(text.rstrip("\x1a"), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. A config is lines of `key: value`.")
    return values


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
