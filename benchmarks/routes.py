"""The speed of a step by two routes, with random weights, on a CPU, on a card or on the null GPU.

bridge    A native model as it is, and forced over the bridge. A step has `batch_size` rows of `dataset.max_seq_len` tokens.
prefixes  Eight examples with a system prompt of 1,000 tokens and 48 of their own, with prefixes shared and not.
"""

from memtune import Config, CrossEntropy, Engine, PackedBatch, load_config  # isort: skip (it sets the allocator up before torch loads)

import argparse
import contextlib
import gc
import statistics
import time

import torch

from benchmarks.harness import hardware, print_table
from benchmarks.kernel_times import cost_of, kernel_times
from memtune.data.batching.batch import IGNORED
from memtune.doctor.speed import ThrowawayModel
from memtune.runtime.device import synchronize
from tests import null_gpu


def _seconds(model: ThrowawayModel, config: Config, batch: PackedBatch) -> float:
    """On the null GPU, that of the card or of the host, whichever is the slower."""
    gc.collect()
    loss, times = CrossEntropy(config), []
    with contextlib.closing(Engine(model, config, max_tokens=batch.tokens)) as engine:
        for _ in range(5):
            started = time.perf_counter()
            engine.train_step([batch], loss)
            synchronize(engine.device)
            times.append(time.perf_counter() - started)
        if not null_gpu.is_loaded():
            return statistics.median(times[2:])
        host = cost_of(lambda: engine.train_step([batch], loss)).host_seconds
        with kernel_times(max(batch.lengths)):
            return max(host, cost_of(lambda: engine.train_step([batch], loss)).seconds)


def _bridge(name: str, job: list[str]) -> dict[str, float]:
    config = load_config(name, job)
    rows = torch.randint(10, 1000, (config.batch_size, config.dataset.max_seq_len)).tolist()
    batch, bridged = PackedBatch.from_examples([(ids, ids) for ids in rows]), ThrowawayModel(config)
    bridged._build("The benchmark asks for it")
    models = {"native": ThrowawayModel(config), "bridge": bridged}
    del bridged
    return {route: batch.tokens / _seconds(models.pop(route), config, batch) for route in list(models)}


def _prefixes(name: str, job: list[str]) -> dict[str, float]:
    prompt, speeds = list(range(10, 1010)), {}
    batch = PackedBatch.from_examples([(prompt + [own] * 48, [IGNORED] * 1000 + [own] * 48) for own in range(10, 18)])
    for setting in ("share_prefixes=false", "share_prefixes=true"):
        config = load_config(name, [*job, setting])
        speeds[setting] = batch.tokens / _seconds(ThrowawayModel(config), config, batch)
    return speeds


def main() -> None:
    comparisons = {"bridge": _bridge, "prefixes": _prefixes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    job = ["model.random_weights=true", "dataset.source=synthetic", "memory_budget=null", *arguments.overrides]
    speeds = comparisons[arguments.comparison](arguments.config, job)
    first = next(iter(speeds.values()))
    print(hardware())
    print_table(
        ["route", "tokens/s", "speed"],
        [[key, f"{speed:,.0f}", f"{speed / first:.2f}x"] for key, speed in speeds.items()],
    )


if __name__ == "__main__":
    main()
