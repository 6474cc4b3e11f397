"""Fetch a model's safetensors weights, config and tokenizer. Runs do this by themselves when they need to."""

import argparse

from memtune.config import catalog
from memtune.runtime import hub


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, or a built-in config's name")
    parser.add_argument("--output-dir", "--to", help="a folder to put the files in, instead of the Hugging Face cache")


def run(arguments: argparse.Namespace) -> None:
    source = arguments.model
    if source in catalog.configs():
        from memtune.config.loading import Draft

        draft = Draft()
        draft.add_file(catalog.configs()[source])
        source = draft.values["model"]["source"]
    print(hub.fetch(source, (*hub.DESCRIPTION, *hub.WEIGHTS, *hub.CODE), arguments.output_dir))
