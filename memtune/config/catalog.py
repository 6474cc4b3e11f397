"""The built-in recipes and configs, and where their files are."""

from dataclasses import dataclass
from pathlib import Path

from memtune.config.methods import RECIPE_NAMES
from memtune.errors import UserError, suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent  # a wheel, or else a checkout


@dataclass(frozen=True)
class Recipe:
    lora: bool | None  # None: as the config says
    distributed: bool
    method: str | None = None  # the name of its section; None is supervised training

    @property
    def path(self) -> Path:
        if self.method:
            return _ROOT / "recipes" / ("dpo.py" if self.method == "preference" else f"{self.method}.py")
        return _ROOT / "recipes" / ("finetune_distributed.py" if self.distributed else "finetune_single_device.py")


_KINDS: dict[str, tuple[bool | None, str | None]] = {
    "full_finetune": (False, None),
    "lora_finetune": (True, None),
    **{name: (None, method) for method, name in RECIPE_NAMES.items()},
    "full_dpo": (False, "preference"),  # these two are torchtune's names
    "lora_dpo": (True, "preference"),
}
RECIPES = {
    f"{name}_{'distributed' if distributed else 'single_device'}": Recipe(lora, distributed, method)
    for name, (lora, method) in _KINDS.items()
    for distributed in (False, True)
}


def configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "configs").glob("*.yaml"))}


def find_config(name: str, beside: Path | None = None) -> Path:
    """A config's file. `beside` is the file that names it as a parent, which is never its own parent."""
    path = (beside.parent if beside else Path()) / Path(name).expanduser()
    if path.is_file() and not (beside and path.samefile(beside)):
        return path
    if name.removesuffix(".yaml") in configs():
        return configs()[name.removesuffix(".yaml")]
    hint = suggestion(name, configs()) or " `memtune ls` lists the built-in ones."
    raise UserError(f"Config '{name}' is neither a file nor a built-in config.{hint}")


def find_recipe(name: str) -> Path:
    if name in RECIPES:
        return RECIPES[name].path
    if name.endswith(".py") and Path(name).is_file():
        return Path(name)
    hint = suggestion(name, RECIPES) or " `memtune ls` lists the built-in ones."
    raise UserError(f"Recipe '{name}' is neither a .py file nor a built-in recipe.{hint}")
