"""Training from Python in one call."""

import gc
import importlib
import os
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.api.config import load_config
from memtune.config import Config
from memtune.config.draft import Overrides
from memtune.config.functions import forget_code
from memtune.errors import forget_notices, is_in_notebook
from memtune.methods.recipes import RECIPES, recipe_name
from memtune.run.out_of_memory import with_restarts
from memtune.run.signals import raising_on_stop


def train(config: str | Path | Mapping[str, Any] | Config, overrides: Overrides = (), *, rows: Any = None) -> Path:
    """Run the built-in recipe for the config's method, and return `output_dir`. Under torchrun, all ranks train.

    `config` and `overrides` are as for `load_config`. `rows` replaces the config's data: it is a list of mappings, or a
    `datasets.Dataset`. A signal makes the run save, and then raises `KeyboardInterrupt` or `SystemExit`.
    """
    forget_notices()
    forget_code()
    loaded = load_config(config, overrides)
    recipe = RECIPES[recipe_name(loaded, distributed="LOCAL_RANK" in os.environ)]
    main = runpy.run_path(str(recipe.path))["main"]
    try:
        with raising_on_stop():
            if "LOCAL_RANK" in os.environ or isinstance(rows, Iterator):  # neither can be started again from here
                main(loaded, rows)
            else:
                with_restarts(lambda more: main(load_config(loaded, more), rows), loaded.output_dir)
    finally:
        gc.collect()  # so that the next run finds the device empty
    folder = Path(loaded.output_dir).expanduser().absolute()
    if is_in_notebook():
        from memtune.reporting.report import render_inline

        importlib.import_module("IPython.display").display_html(render_inline(folder), raw=True)
    return folder
