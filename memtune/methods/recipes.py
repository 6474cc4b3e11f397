"""The built-in recipes, and finding a recipe by its name."""

from pathlib import Path
from typing import NamedTuple

from memtune.config.catalog import ROOT
from memtune.config.schema import Config
from memtune.errors import UserError, suggestion
from memtune.methods.base import Method
from memtune.methods.registry import METHODS, method_of


class Recipe(NamedTuple):
    method: type[Method]
    lora: bool | None  # None: as the config says
    distributed: bool
    path: Path


RECIPES = {
    f"{name}_{devices}": Recipe(
        method, lora, devices == "distributed", ROOT / "recipes" / method.recipe_file.format(devices=devices)
    )
    for method in METHODS
    for name, lora in method.recipes.items()
    for devices in ("single_device", "distributed")
}


# torchtune has recipes of its own for quantisation-aware training. Here that is a key of the config.
TORCHTUNE_NAMES = {
    "qat_single_device": "full_finetune_single_device",
    "qat_distributed": "full_finetune_distributed",
    "qat_lora_finetune_distributed": "lora_finetune_distributed",
}


def recipe_name(config: Config, distributed: bool = False) -> str:
    """The built-in recipe that runs this config."""
    name = next(name for name, lora in method_of(config).recipes.items() if lora in (None, bool(config.lora)))
    return f"{name}_{'distributed' if distributed else 'single_device'}"


def find_recipe(name: str) -> Path:
    if name in RECIPES:
        return RECIPES[name].path
    if name.endswith(".py") and Path(name).is_file():
        return Path(name)
    hint = suggestion(name, RECIPES) or " `memtune ls` lists the built-in ones."
    raise UserError(f"Recipe '{name}' is neither a .py file nor a built-in recipe.{hint}")
