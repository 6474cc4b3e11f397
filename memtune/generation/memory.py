"""How generation divides the memory that training is not using. A run and its plan both ask here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from memtune.generation.layers import copy_bytes, linear_groups
from memtune.generation.prefill import GATHERED_KEYS, PREFILL_TOKENS
from memtune.generation.sampling import Sampling
from memtune.generation.step import padded_rows
from memtune.models.cache import key_dtype
from memtune.models.kernels.cached_attention import reads_keys_in_place
from memtune.models.kernels.experts import Experts
from memtune.models.stages import StagedModel
from memtune.quant.few_rows import fast_dtype, reads_four_bits
from memtune.quant.formats import DENSE
from memtune.quant.linear import Linear
from memtune.runtime.device import is_host

MAX_ANSWERS = 256  # the most in a batch, since more are no faster
FETCHED_TOGETHER = 8  # micro-batches of prompts, where each pass has to fetch weights
_EXPERTS_FOR_A_TOKEN = 8  # few models have more
_FETCHING_COST = 36  # how many times as long a weight takes to reach a card as to be read there
_STEPS_TO_REPAY_PACKING = 48


class Demand(NamedTuple):
    """What a call asks for."""

    answers: int
    slots: int  # that a full batch of the longest answers would fill
    longest_prompt: int
    longest: int  # an answer with its prompt
    prompt_tokens: int  # that are computed for all the prompts together
    new_tokens: int  # the most that the model writes for one answer


class Allotment(NamedTuple):
    rows: int
    slots: int
    held_units: int  # how many of the units that are away stay on the device
    copies: int  # bytes for a CPU's copies of weights
    peak: int  # the bytes of all of it, with a step's or a prefill's activations


def most_rows(answers: int, sampling: Sampling) -> int:
    return max(1, min(answers, sampling.batch_size or MAX_ANSWERS))


def _block_features(block: torch.nn.Module) -> int:
    """The values that go into and come out of a block's matmuls for one token, which is about what its pass holds."""
    features = sum(sum(layer.shape) for layer in block.modules() if isinstance(layer, Linear))
    for experts in block.modules():
        if isinstance(experts, Experts):
            features += min(experts.count, _EXPERTS_FOR_A_TOKEN) * sum(map(sum, experts.shapes.values()))
    return features


class GenerationSizes:
    """A model's sizes in bytes, as they matter to generation. Its weights need not be loaded."""

    def __init__(self, decoder: StagedModel, device: torch.device) -> None:
        self.decoding, self.device, self.vocab_size = decoder.decoding(), device, decoder.vocab_size
        dtype, blocks = decoder.dtype, [decoder.get_submodule(path) for path in decoder.block_paths or [""]]
        self.slot = self.decoding.key_elements * key_dtype(dtype, device).itemsize
        self.slot_in_a_block, self.hidden = self.slot // len(blocks), decoder.hidden_size * dtype.itemsize
        self.prefill_token = max(map(_block_features, blocks)) * dtype.itemsize
        groups = linear_groups(decoder)
        layers = [layer for group in groups for layer in group]
        self.decoded_weight = max((self._decoded_bytes(layer, dtype) for layer in layers), default=0)
        adapted = sum(layer.rank * sum(layer.shape) for layer in layers)
        for experts in decoder.modules():
            if isinstance(experts, Experts):
                adapted += experts.rank * experts.count * sum(map(sum, experts.shapes.values()))
        self.adapters, self.copies, self.converts = adapted * dtype.itemsize, [], False
        if is_host(device):
            self.copies = [copy_bytes(group, dtype, device) for group in groups]
            is_emulated = fast_dtype(dtype, device) != dtype
            self.converts = is_emulated or any(layer.weight_format.storage is not DENSE for layer in layers)

    def _decoded_bytes(self, layer: Linear, dtype: torch.dtype) -> int:
        if reads_four_bits(layer, self.device):  # for many rows, the library decodes the whole weight
            return math.prod(layer.shape) * dtype.itemsize
        return layer.weight_format.workspace(math.prod(layer.shape), dtype.itemsize, self.device)

    def _activations(self, demand: Demand, sampling: Sampling, rows: int, fetches: bool) -> int:
        """The more of a prefill's and of a step's."""
        may_cut = self.decoding.shares_prefixes
        tokens = min(demand.prompt_tokens, PREFILL_TOKENS if may_cut else max(PREFILL_TOKENS, demand.longest_prompt))
        keys = min(rows * demand.longest_prompt, max(GATHERED_KEYS, demand.longest_prompt))
        prefill = tokens * self.prefill_token
        if demand.prompt_tokens < rows * (demand.longest_prompt - 1) or demand.longest_prompt > PREFILL_TOKENS:
            prefill += keys * self.slot_in_a_block
        if fetches:
            prefill += min(demand.prompt_tokens, FETCHED_TOGETHER * tokens) * self.hidden
        step = self.vocab_size * sampling.bytes_per_logit()
        if not reads_keys_in_place(self.device):
            step = max(step, 2 * demand.longest * self.slot_in_a_block)
        return self.decoded_weight + max(prefill, padded_rows(rows, self.device) * step)

    def _copies(self, demand: Demand, rows: int, room: int) -> int:
        """Packing a weight that needs no converting gains less, so it takes more steps to repay."""
        steps = demand.new_tokens * -(-demand.answers // rows)
        if steps < (4 if self.converts else _STEPS_TO_REPAY_PACKING):
            return 0
        return max(0, min(sum(self.copies), room - max(self.copies, default=0)))

    def allot(self, demand: Demand, sampling: Sampling, room: int, away: Sequence[int], weights: int) -> Allotment:
        """Divide `room`. `away` has the sizes of the units that are not on the device, largest first, of `weights` in all.

        One prompt is always given room, whether or not there is any.
        """
        rows = wanted_rows = most_rows(demand.answers, sampling)

        def for_rows(rows: int, fetches: bool) -> int:
            states = padded_rows(rows, self.device) * self.decoding.state_bytes
            return states + self.adapters + self._activations(demand, sampling, rows, fetches)

        while rows > 1 and for_rows(rows, False) > room // 2:
            rows = rows * 3 // 4
        wanted, least = 1 + -(-demand.slots * rows // wanted_rows), 2 + demand.longest_prompt
        wanted = max(wanted, 1 + demand.longest)
        # Converting a weight for every token costs more than a smaller cache does.
        if self.converts and self.copies and not away:
            beside_copies = (room - sum(self.copies) - max(self.copies) - for_rows(rows, False)) // max(1, self.slot)
            wanted = min(wanted, beside_copies) if beside_copies > demand.longest else wanted
        options = []
        for held in range(len(away) + 1):
            passing = sum(away[held : held + 2])  # the unit that runs, and the next
            taken = sum(away[:held]) + passing + for_rows(rows, held < len(away))
            slots = min(wanted, (room - taken) // max(1, self.slot))
            if held and slots < min(wanted, 1 + demand.longest):
                continue
            slots = max(slots, least)
            # A smaller cache takes more passes over the weights, and a pass is slow for each byte that it fetches.
            cost = wanted / slots * (weights + _FETCHING_COST * sum(away[held:]))
            options.append((cost, held, slots, taken + slots * self.slot))
        _, held, slots, peak = min(options)
        copies = self._copies(demand, rows, room - peak) if held == len(away) else 0
        return Allotment(rows, slots, held, copies, peak + copies)
