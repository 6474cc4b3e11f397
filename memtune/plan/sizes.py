"""The sizes of a job that no saver changes. They come from the engine's own units and buckets, on the meta device."""

from dataclasses import dataclass

import torch

from memtune.config.schema import Config
from memtune.engine.model import Model
from memtune.engine.state_queue import StateQueue
from memtune.engine.units import Unit, Units
from memtune.models.decoder import Decoder
from memtune.models.linear import Linear
from memtune.optim.bucket import is_widened
from memtune.optim.kinds import OptimizerKind
from memtune.optim.layout import Piece, divide, state_bytes
from memtune.optim.rounding import BLOCK, NOISE_BYTES, TUNING_ROWS, rows_at_once
from memtune.peft.lora import LoraLinear
from memtune.plan.bridged import Footprint
from memtune.runtime.compiler import obstacle
from memtune.runtime.device import is_present
from memtune.runtime.ranks import shard_rows

# Measured bytes of temporaries for each element that a library steps at once, uncompiled or on a CPU.
_TEMPORARIES = {"memtune": 28, "bitsandbytes": 30, "torchao": 12, "other": 8}
_SMALLEST_PAGED = 100_000


@dataclass(frozen=True)
class UnitSizes:
    weights: int
    gradients: int
    shard_weights: int  # on the first rank, which holds the most
    shard_gradients: int


def compiles(config: Config, device: torch.device) -> bool:
    """A GPU that is not here to ask is taken to be Ampere or newer."""
    return config.compile and not (is_present(device) and obstacle(device))


class Sizes:
    def __init__(
        self,
        model: Model,
        config: Config,
        kind: OptimizerKind,
        ranks: int,
        step_device: torch.device,
        bridged: Footprint | None,
    ) -> None:
        units, decoder = Units(model.decoder), model.decoder
        self.lora, self.item, self.tied = model.lora, decoder.dtype.itemsize, units.head is units.embedding
        self.width, self.vocabulary = decoder.width, decoder.vocabulary
        self.shape = decoder.shape if isinstance(decoder, Decoder) else None
        self.bridged = bridged
        buckets = divide({unit.name: unit.shards(0, ranks) for unit in units.all}, kind, config, step_device)

        def measure(unit: Unit) -> UnitSizes:
            whole = {name: shape.nbytes for name, shape in unit.shapes.items()}
            shard = {name: whole[name] // len(t) * len(shard_rows(len(t), 0, ranks)) for name, t in unit.shapes.items()}
            totals = [sum(sizes[name] for name in names) for sizes in (whole, shard) for names in (whole, unit.trained)]
            return UnitSizes(totals[0], totals[1], totals[2], totals[3])

        measured = {unit: measure(unit) for unit in units.all}
        self.embedding, self.head = measured[units.embedding], measured[units.head]
        blocks = [measured[unit] for unit in units.blocks] or [UnitSizes(0, 0, 0, 0)]
        self.block = max(blocks, key=lambda sizes: sizes.weights + sizes.gradients)
        self.parameters = sum(parameter.numel() for parameter in model.stored.parameters())
        self.blocks = len(units.blocks)
        self.total = UnitSizes(
            sum(sizes.weights for sizes in measured.values()),
            sum(sizes.gradients for sizes in measured.values()),
            sum(sizes.shard_weights for sizes in measured.values()),
            sum(sizes.shard_gradients for sizes in measured.values()),
        )
        queue = StateQueue(units, buckets, kind, step_device)
        self.state = sum(queue.sizes)
        # If that state is offloaded, this much is on the device: in each unit's backward pass, and at most.
        self.state_at = {name: queue.bytes_in_flight(place) for name, place in queue.starts.items()}
        self.most_state_in_flight = max(map(queue.bytes_in_flight, range(len(queue.sizes))))
        head = decoder.logits_head()
        self.head_is_plain = head.is_plain
        self.table_gradient = (table := model.shapes[decoder.tables[0]]).nbytes * table.requires_grad
        self.shapes_logits = head.cap is not None or head.scale != 1
        layers = [module for module in (units.blocks or units.all)[-1].modules() if isinstance(module, Linear)]
        self.largest_layer = max((layer.in_features * layer.out_features for layer in layers), default=0)
        adapted = [layer for layer in layers if isinstance(layer, LoraLinear)]
        self.adapted_inputs = sum(layer.in_features for layer in adapted)
        self.adapted_outputs = sum(layer.out_features for layer in adapted)
        self.adapted_layers = len(adapted)
        pieces = [piece for some in buckets.values() for bucket in some for piece in bucket]
        self.largest_bucket = max(sum(p.size for p in bucket) for some in buckets.values() for bucket in some)
        # A host step's two staging buffers take turns, each as large as the largest bucket that it has held.
        turns = [[b for some in buckets.values() for b in some[first::2]] for first in (0, 1)]
        self.staging = sum(
            max((2 * sum(p.size * p.shard.dtype.itemsize for p in b) for b in some), default=0) for some in turns
        )
        # Of paged state, the blocks' scales and the whole of small tensors stay on the card.
        self.never_paged = sum(
            state_bytes(piece, kind) if piece.size < _SMALLEST_PAGED else piece.size // 64 * kind.moments * kind.low_bit
            for piece in pieces
        )
        # FSDP2 pins each shard on its own, and torch rounds every pinned buffer up to a power of two.
        shards = [t.nbytes // len(t) * -(-len(t) // ranks) for unit in units.all for t in unit.shapes.values()]
        self.pinned_growth = sum(1 << (size - 1).bit_length() for size in shards) / sum(shards)
        rounds = kind.library == "memtune" or any(is_widened(piece, kind, config) for piece in pieces)
        self.noise = NOISE_BYTES * rounds
        self.step_workspace = self._step_workspace(max(pieces, key=lambda piece: piece.size), kind, config, step_device)

    def _step_workspace(self, largest: Piece, kind: OptimizerKind, config: Config, device: torch.device) -> int:
        widened = 0
        if is_widened(largest, kind, config):  # weights, gradients and resting bf16 moments, each in fp32
            widened = self.largest_bucket * (8 + (0 if kind.bits else 4 * kind.moments))
        at_once = largest.size
        if kind.library == "memtune":
            compiled = compiles(config, device)
            if compiled and device.type == "cuda":  # the kernel has no temporaries, but is tuned on scratch tensors
                return TUNING_ROWS * BLOCK * 6 * self.item
            at_once = min(at_once, rows_at_once(device, compiled) * BLOCK)
            return at_once * (12 if compiled else _TEMPORARIES["memtune"])
        if kind.arguments.get("fused") or (kind.library == "bitsandbytes" and device.type == "cuda"):
            at_once = 0
        return widened + at_once * _TEMPORARIES[kind.library]
