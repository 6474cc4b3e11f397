"""A model's loss, and the scores of its answers: on the rows that its run held out, or on those that you name."""

import argparse
import json
from pathlib import Path
from typing import Any

from memtune.cli.launch import add_config_arguments, add_result_arguments
from memtune.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a run, checkpoint, adapter or model; default: the config's model")
    add_config_arguments(parser, required=False)
    add_result_arguments(parser)
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="exact_match, contains, number, math, json, tool_calls, or file.py:function; may be given several times",
    )
    parser.add_argument(
        "--predictions", type=Path, metavar="FILE", help="write each answer there, as JSON Lines or CSV"
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="PATH",
        help="score the weights of this folder or GGUF file, which the result gave",
    )
    parser.add_argument("--against-base", action="store_true", help="also evaluate the model from before the tuning")
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: twice the longest reference, and at least 256"
    )
    parser.add_argument("--json", action="store_true")


def _lines(figures: dict[str, Any], examples: int) -> list[str]:
    means = {
        name: value
        for name, value in figures.items()
        if name not in ("examples", "intervals", "base", *figures["intervals"])
    }
    parts = [f"{name.replace('_', ' ')} {value:.{2 if name == 'perplexity' else 4}f}" for name, value in means.items()]
    lines = [", ".join([*parts, f"over {examples:,} examples."]).capitalize()]
    for name, (low, high) in figures["intervals"].items():
        lines.append(f"{name}: {figures[name]:.3f} (95% interval: {low:.3f} to {high:.3f})")
    return lines


def run(arguments: argparse.Namespace) -> None:
    source, overrides = arguments.model, arguments.overrides
    if source and "=" in source and not Path(source).exists():
        source, overrides = None, [source, *overrides]
    if not (source or arguments.config):
        raise UserError("Name a model to evaluate, or give --config.")
    if arguments.base and not source:
        raise UserError("--base is for a run, a checkpoint or an adapter. With a config alone, set model.source.")
    if arguments.against_base and not source:
        raise UserError("--against-base compares a result with its base. Name a run, a checkpoint or an adapter.")
    if arguments.export and not source:
        raise UserError("--export scores an export of a result. Name that result too.")
    if arguments.max_new_tokens is not None and arguments.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be at least 1.")
    from memtune.inference.eval_request import Request
    from memtune.inference.evaluating import Evaluation

    request = Request(
        source=source,
        config_name=arguments.config,
        overrides=overrides,
        trust_remote_code=arguments.trust_remote_code,
        base=arguments.base,
        metrics=arguments.metric,
        predictions=arguments.predictions and arguments.predictions.expanduser(),
        against_base=arguments.against_base,
        max_new_tokens=arguments.max_new_tokens,
        export=arguments.export,
    )
    figures = Evaluation(request).run()
    if arguments.json:
        print(json.dumps(figures))
        return
    print(*_lines(figures, figures["examples"]), sep="\n")
    if arguments.against_base:
        print("\nBefore tuning:", *_lines(figures["base"], figures["examples"]), sep="\n")
