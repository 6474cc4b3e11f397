"""The decoding step: the next token of every answer. Its shapes and addresses are fixed, so a GPU can replay it as a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from memtune.data.batching.batch import PackedBatch
from memtune.errors import notice
from memtune.generation.answers import Answer
from memtune.generation.sampling import Sampling
from memtune.models.cache import SPARE_SLOT, Cache, Decode
from memtune.models.kernels.cached_attention import reads_keys_in_place
from memtune.models.stages import BlockRunner
from memtune.runtime.compiler import Compiled
from memtune.runtime.device import for_device, is_host, send_into
from memtune.runtime.graphs import CaptureFailed, Graphs

READ_EVERY = {"cpu": 1, "other": 8}  # steps between reads. A read shows who has finished, but waits for a GPU.
# A batch is padded to one of these sizes, or to a multiple of the last. A GPU captures each, and a CPU builds kernels for each.
ROWS = {"cpu": (1, 2, 4), "other": (2, 4, 8, 16, 32)}
# A kernel that reads the keys in place does not mind a wide table, so few widths are captured.
_LEAST_WIDTH_IN_PLACE = 4096

_compiled = functools.cache(Compiled)


class CompiledRunner(BlockRunner):
    def run(self, part: Callable[..., Any], block: nn.Module, *inputs: Any) -> Any:
        return _compiled(part)(block, *inputs)

    def run_last(self, part: Callable[..., torch.Tensor], block: nn.Module, *inputs: Any) -> torch.Tensor:
        return self.run(part, block, *inputs, None)


def padded_rows(answers: int, device: torch.device) -> int:
    sizes = for_device(device, ROWS)
    return next((size for size in sizes if size >= answers), -(-answers // sizes[-1]) * sizes[-1])


def _padded_width(slots: int, device: torch.device) -> int:
    if is_host(device):
        return -(-slots // 16) * 16
    return max(1 << (slots - 1).bit_length(), _LEAST_WIDTH_IN_PLACE if reads_keys_in_place(device) else 128)


class _Step:
    """The step for one shape. Each run leaves the next one's input, so that several can follow without the host."""

    def __init__(self, cache: Cache, rows: int, width: int) -> None:
        device, turns = cache.device, for_device(cache.device, READ_EVERY)
        self.cache = cache
        self.table = torch.empty(rows, width, dtype=torch.int32, device=device)
        # The newest tokens, their places in the table, and their positions for RoPE, which images may have shifted.
        self.inputs = torch.empty(3, rows, dtype=torch.int64, device=device)
        self.draws = torch.empty(turns, rows, device=device)
        self.results = torch.empty(turns, 2, rows, dtype=torch.float64, device=device)  # tokens and log-probabilities
        self.turn = torch.empty(1, dtype=torch.int64, device=device)
        nothing = torch.zeros(rows, dtype=torch.int64)
        batch = PackedBatch(nothing, nothing, (1,) * rows, nothing[:0], nothing[:0]).to(device)
        self.batch = batch.with_fields(input_ids=self.inputs[0], positions=self.inputs[2])
        self.has_run = False
        self.replay: Callable[[], None] | None = None

    def load(self, answers: Sequence[Answer], slots: Sequence[np.ndarray], steps: int) -> None:
        table = np.full(self.table.shape, SPARE_SLOT, np.int32)
        inputs, draws = np.zeros(self.inputs.shape, np.int64), np.zeros(self.draws.shape, np.float32)
        for row, (answer, own) in enumerate(zip(answers, slots, strict=True)):
            table[row, : len(own)] = own
            inputs[:, row] = answer.last_token, answer.length - 1, answer.length - 1 + answer.position_shift
            draws[:steps, row] = answer.draws.random(steps, np.float32)
        for target, values in ((self.table, table), (self.inputs, inputs), (self.draws, draws)):
            send_into(target, torch.from_numpy(values))
        self.turn.zero_()

    def run(self, logits_of: Callable[[PackedBatch], torch.Tensor], sampling: Sampling) -> None:
        newest, places, _ = self.inputs
        logits = logits_of(self.batch.with_fields(cache=Decode(self.cache, self.table, places)))
        tokens, logprobs = sampling.choose(logits, self.draws.index_select(0, self.turn)[0])
        self.results.index_copy_(0, self.turn, torch.stack([tokens.double(), logprobs.double()])[None])
        newest.copy_(tokens)
        self.inputs[1:].add_(1)
        self.turn += 1


class Steps:
    """Runs decoding steps over a cache. `logits_of(batch)` is the model. With `captures`, they are replayed as CUDA graphs."""

    def __init__(
        self, cache: Cache, logits_of: Callable[[PackedBatch], torch.Tensor], sampling: Sampling, captures: bool
    ) -> None:
        self.cache, self._logits_of, self._sampling, self._captures = cache, logits_of, sampling, captures
        self._graphs, self._by_shape = Graphs(cache.device), dict[tuple[int, int], _Step]()

    def _run_once(self, step: _Step) -> None:
        """The first run of a shape compiles and tunes its kernels, which a capture cannot do. The second is captured."""
        run = functools.partial(step.run, self._logits_of, self._sampling)
        if self._captures and step.has_run and not step.replay:
            try:
                step.replay = self._graphs.capture(run)
            except CaptureFailed as error:
                self._captures = False
                notice(
                    f"This model's decoding step cannot be captured as a CUDA graph ({error}), so it runs more slowly."
                )
        (step.replay or run)()
        step.has_run = True

    def run(
        self, answers: Sequence[Answer], slots: Sequence[np.ndarray], steps: int, meanwhile: Callable[[], None]
    ) -> list[tuple[list[int], list[float]]]:
        """Each answer's next tokens and their log-probabilities. `slots` has each one's, with those for the new tokens.

        `meanwhile` is called once the steps are launched, so on a GPU it runs while they do.
        """
        device = self.cache.device
        shape = padded_rows(len(answers), device), _padded_width(max(map(len, slots)), device)
        if shape not in self._by_shape:
            self._by_shape = {known: step for known, step in self._by_shape.items() if step.replay}
            self._by_shape[shape] = _Step(self.cache, *shape)
        step = self._by_shape[shape]
        step.load(answers, slots, steps)
        for _ in range(steps):
            self._run_once(step)
        meanwhile()
        tokens, logprobs = step.results.cpu()[:steps, :, : len(answers)].permute(1, 2, 0)
        return list(zip(tokens.long().tolist(), logprobs.tolist(), strict=True))

    def close(self) -> None:
        self._by_shape.clear()
        self._graphs.close()
        self.cache.close()
