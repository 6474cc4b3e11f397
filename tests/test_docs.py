import argparse
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

from memtune import load_config
from memtune.config import catalog

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"(?m)^memtune .*$", "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text())))
]


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_in_the_docs_parses_and_its_config_loads(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    _, name, *words = shlex.split(line, comments=True)
    parser = argparse.ArgumentParser()
    importlib.import_module(f"memtune.cli.{name}").add_arguments(parser)
    arguments = vars(parser.parse_intermixed_args(words))
    if config := arguments.get("config") or arguments.get("file"):
        recipe, loaded = catalog.RECIPES.get(arguments.get("recipe")), load_config(config, arguments["overrides"])
        assert recipe is None or recipe.lora in (None, bool(loaded.lora))


def test_the_table_of_keys_follows_the_schema():
    assert runpy.run_path(str(ROOT / "docs/config_reference.py"))["page"]() == (ROOT / "docs/config.md").read_text()


def test_links_lead_somewhere():
    links = [
        page.parent / link for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#.*?)?\)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
