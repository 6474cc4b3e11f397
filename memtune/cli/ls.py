"""List the built-in recipes and configs."""

import argparse

from memtune.config import catalog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    print("Recipes")
    for name, recipe in catalog.RECIPES.items():
        what = "LoRA, QLoRA or DoRA" if recipe.lora else "every weight"
        print(f"  {name:<30}{what}, on {'several devices' if recipe.distributed else 'one device'}")
    print("\nConfigs (memory is predicted)")
    for name, path in catalog.configs().items():
        print(f"  {name:<30}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
