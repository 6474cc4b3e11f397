"""The sizes of a job that no saver changes. They come from the engine's own units and buckets, on the meta device."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from memtune.config.schema import Config
from memtune.engine.state_queue import StateQueue
from memtune.engine.units import Unit, Units
from memtune.engine.weights import resident_indices
from memtune.loading.model import ModelSpec
from memtune.models.kernels.experts import MATRICES, Experts
from memtune.models.stages import Footprint, StagedModel, Workload
from memtune.optim.groups import Optimizers
from memtune.optim.layout import BucketLayout, divide
from memtune.optim.rounding import NOISE_BYTES
from memtune.plan.arithmetic import block_arithmetic
from memtune.plan.cards import Card
from memtune.quant.linear import Linear
from memtune.quant.rounded import Weight
from memtune.runtime.compiler import why_cannot_compile
from memtune.runtime.device import has_native_bf16, is_present
from memtune.runtime.pinning import pinned_by_torch
from memtune.runtime.ranks import largest_shard_bytes


class UnitSizes(NamedTuple):
    weights: int = 0
    gradients: int = 0
    shard_weights: int = 0  # on the first rank, which holds the most
    shard_gradients: int = 0


def has_bf16(device: torch.device, card: Card | None) -> bool:
    """A GPU that this machine lacks is taken to be Ampere or newer, unless it is a known card."""
    if card:
        return card.has_bf16
    return not is_present(device) or has_native_bf16(device)


def compiles(config: Config, device: torch.device, card: Card | None = None) -> bool:
    """Whether the run's code will be compiled."""
    if card and not card.has_bf16:
        return False
    return config.compile and not (is_present(device) and why_cannot_compile(device))


def _measure(units: Iterable[Unit], ranks: int) -> UnitSizes:
    weights = [shape for unit in units for shape in unit.shapes.values()]
    trained = [shape for shape in weights if shape.requires_grad]
    return UnitSizes(
        weights=sum(shape.nbytes for shape in weights),
        gradients=sum(shape.nbytes for shape in trained),
        shard_weights=sum(largest_shard_bytes(shape, ranks) for shape in weights),
        shard_gradients=sum(largest_shard_bytes(shape, ranks) for shape in trained),
    )


def _rounded_weights(decoder: StagedModel) -> Iterator[Weight]:
    """Those that quantisation-aware training rounds."""
    for module in decoder.modules():
        if isinstance(module, Linear) and module.rounding:
            yield module.to_round()
        elif isinstance(module, Experts) and module.rounding:
            yield from map(module.to_round, MATRICES)


def _host_step_buffers(layouts: Mapping[str, Sequence[BucketLayout]]) -> int:
    """The bytes of the two host buffers that a unit's buckets alternate in. Each grows to its largest weights and gradients."""
    largest = [0, 0]
    for buckets in layouts.values():
        for index, bucket in enumerate(buckets):
            size = 2 * sum(piece.size * piece.shard.dtype.itemsize for piece in bucket.pieces)
            largest[index % 2] = max(largest[index % 2], size)
    return sum(largest)


class InFlight(NamedTuple):
    """The bytes of offloaded state that are on the device: in each unit's backward pass, and at most in its step."""

    at_embedding: int
    at_blocks: list[int]
    at_head: int
    most: dict[str, int]  # by the unit's name


def _in_flight(queue: StateQueue, units: Units) -> InFlight:
    at = {unit: queue.bytes_in_flight(queue.starts[unit.name]) for unit in units.all}
    bounds = itertools.pairwise([*(queue.starts[unit.name] for unit in units.backward_order), len(queue.sizes)])
    most = {
        unit.name: max(map(queue.bytes_in_flight, range(start, stop)), default=0)
        for unit, (start, stop) in zip(units.backward_order, bounds, strict=True)
    }
    return InFlight(at[units.embedding], [at[unit] for unit in units.blocks], at[units.head], most)


class StateSizes:
    """The bytes of the optimizers' state and workspace, on the first rank."""

    def __init__(self, units: Units, optimizers: Optimizers, ranks: int) -> None:
        layouts = divide({unit.name: unit.shards(0, ranks) for unit in units.all}, optimizers)
        buckets = [bucket for unit_buckets in layouts.values() for bucket in unit_buckets]
        self.stored = sum(bucket.stored_bytes for bucket in buckets)
        self.paged = sum(bucket.paged_bytes for bucket in buckets)
        # By `Savers.reads_tables_whole`.
        self.in_flight = {
            whole: _in_flight(StateQueue(units, layouts, optimizers.device, whole), units) for whole in (False, True)
        }
        self.host_step_buffers = _host_step_buffers(layouts)
        rounds = any(any(map(backend.rounds, pieces)) for backend, pieces in buckets)
        self.noise = NOISE_BYTES if rounds else 0
        compiled = compiles(optimizers.config, optimizers.device)
        # The workspace of a step: for a block, and for the embedding or the head, which may have another optimizer.
        workspaces = {
            unit: max(
                (backend.step_workspace(pieces, compiled) for backend, pieces in layouts.get(unit.name, [])), default=0
            )
            for unit in units.all
        }
        self.block_workspace = max((workspaces[unit] for unit in units.blocks), default=0)
        self.head_workspace = max(workspaces[units.embedding], workspaces[units.head])


class Sizes:
    """The sizes of the model's weights and gradients. They must be measured before it is loaded."""

    def __init__(self, model: ModelSpec, ranks: int, offload_tables: bool = False) -> None:
        decoder = model.decoder
        self.units = units = Units(decoder, offload_tables)
        self.footprint: Callable[[Workload], Footprint] = decoder.footprint()
        self.itemsize, self.hidden_size, self.vocab_size = (
            decoder.dtype.itemsize,
            decoder.hidden_size,
            decoder.vocab_size,
        )
        self.blocks, self.tied, self.can_tile_mlp = (
            len(units.blocks),
            units.head is units.embedding,
            decoder.can_tile_mlp,
        )
        self.can_compile, self.can_keep_attention = decoder.can_compile, decoder.can_keep_attention
        self.mixers, self.arithmetic = decoder.mixers(), block_arithmetic(model, units)
        self.head_rows = len(model.shapes[decoder.canonical_names()[decoder.head_weight]])
        self.head_trains = decoder.get_parameter(decoder.head_weight).requires_grad

        self.total = _measure(units.all, ranks)
        self.embedding, self.head = _measure([units.embedding], ranks), _measure([units.head], ranks)
        blocks = [_measure([unit], ranks) for unit in units.blocks]
        self.block = max(blocks, key=lambda sizes: sizes.weights + sizes.gradients, default=UnitSizes())
        # The weights of each number of resident blocks.
        self.resident_weights = [
            sum(blocks[index].weights for index in resident_indices(count, len(blocks), len(blocks)))
            for count in range(len(blocks) + 1)
        ]
        # FSDP2 pins each shard on its own.
        shards = [largest_shard_bytes(shape, ranks) for shape in model.shapes.values()]
        self.pinned_growth = sum(map(pinned_by_torch, shards)) / sum(shards)

        head, table = decoder.head(), decoder.get_parameter(decoder.embedding_weight)
        self.head_is_plain, self.rescales_logits = head.is_plain, head.rescales_logits
        # A lookup may build a gradient of the whole table, to be added to the one that is there.
        self.lookup_gradient = table.nbytes if table.requires_grad and not decoder.accumulates_embedding_gradient else 0
        layers = [module for module in (units.blocks or units.all)[-1].modules() if isinstance(module, Linear)]
        self.largest_layer = max((layer.in_features * layer.out_features for layer in layers), default=0)
        self.weight_formats = {module.weight_format for module in decoder.modules() if isinstance(module, Linear)}
        self.is_quantized = any(weight_format.is_quantized for weight_format in self.weight_formats)
        self.rounded_weights = list(_rounded_weights(decoder))
