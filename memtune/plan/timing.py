"""The time of a step, from a card's rates. The budget ranks settings by it, and `plan` prints it for a known card.

A kernel is taken to run at the full rate of the arithmetic or of the memory, whichever bounds it, as on the null GPU's clock.
"""

import math

from memtune.config.schema import Config
from memtune.engine.savers import Savers
from memtune.losses.chunks import chunk_size
from memtune.models.stages import AttentionSize
from memtune.plan.between_steps import Generation
from memtune.plan.cards import typical_card
from memtune.plan.estimate import Planner
from memtune.plan.sizes import compiles, has_bf16
from memtune.runtime.device import HOST, is_host

SMALL_CHUNK = 128  # the loss.chunk_tokens that the search tries
_DISK_RATE = 1e9  # bytes a second
_UNCOMPILED_PASSES = 2.5  # over the activations, for each one that compiled code makes
_UNCOMPILED_ROUNDING = 16  # passes of a value's size: rounding and scaling each take four operations on copies in fp32
_UNCOMPILED_GRID = 12  # times the traffic of the compiled kernel that rounds a weight for an export
_DELTA_NET_PASSES = 12  # over its values, in the forward pass: its chunks' states are several times their size
_HOST_SECONDS = 2e-3  # for the host to issue one pass of a compiled block
_SMALL_KERNELS_SECONDS = 6e-5  # in a block of a decoding step, besides its matmuls
_STATE_PASSES = 6  # over a delta net's state, in a decoding step


def _beyond(transfer: float, arithmetic: float) -> float:
    """The seconds of a transfer that arithmetic does not hide. It never hides those for the head and the embedding."""
    return max(0.05 * transfer, transfer - arithmetic)


class _StepTime:
    """Each method gives seconds. Those of a pass are for all the blocks, and for one micro-batch."""

    def __init__(self, planner: Planner, config: Config, savers: Savers, tokens: int) -> None:
        self.planner, self.config, self.savers = planner, config, savers
        self.sizes, self.tokens = planner.sizes_under(config), tokens
        self.work, self.layout, device = self.sizes.arithmetic, planner.layout(config), planner.device
        card = planner.card or typical_card(device)
        self.flops = 1e12 * (card.tflops if self.sizes.itemsize == 2 else card.fp32_tflops)
        self.memory_rate, self.link_rate = 1e9 * card.memory_gbps, 1e9 * card.link_gbps
        self.is_compiled = compiles(config, device, planner.card) and self.sizes.can_compile
        self.in_8_bits = config.matmul_dtype != "auto" and not is_host(device)
        self.converts_to_fp16 = self.sizes.itemsize == 2 and not has_bf16(device, planner.card)
        self.recomputed = savers.recomputed_blocks / max(1, self.sizes.blocks)

    def _over(self, features: float) -> float:
        """For one pass over that many values of each token."""
        return self.tokens * features * self.sizes.itemsize / self.memory_rate

    def _matmuls(self, share: float, trains: bool = False) -> float:
        """For one matmul with that share of the weights, or with those that train. Each tile of tokens reads them again."""
        work, tiles = self.work, -(-self.tokens // (self.config.mlp_tile_tokens or self.tokens))
        arithmetic = 2 * self.tokens * share * work.weights / (self.flops * (2 if self.in_8_bits else 1))
        seconds = max(arithmetic, tiles * share * work.stored_bytes / self.memory_rate)
        if not trains:  # a converted weight is read as it is stored, and written in the matmul's type
            converted = work.converted_weights + (
                work.weights if self.converts_to_fp16 and not work.converted_weights else 0
            )
            seconds += tiles * share * (work.stored_bytes + 2 * converted) * bool(converted) / self.memory_rate
            for weight in self.sizes.rounded_weights:  # it is read and written, and so is an adapter's update, in fp32
                traffic = (2 * self.sizes.itemsize + 8 * bool(weight.adapter)) * math.prod(weight.shape)
                seconds += tiles * share * traffic * (1 if self.is_compiled else _UNCOMPILED_GRID) / self.memory_rate
        if self.in_8_bits:  # an operand is read and rounded, and the product is read and scaled
            seconds += self._over(share * work.features * (1 if self.is_compiled else _UNCOMPILED_ROUNDING))
        if self.converts_to_fp16:
            # An operand is measured, read and written, and the product is read in fp32 and written.
            seconds += self._over(3 * share * work.features)
        return seconds

    def _attention(self) -> float:
        """For the forward pass of the mixers."""
        length, seconds = min(self.tokens, self.config.dataset.max_seq_len), 0.0
        for mixer in self.sizes.mixers:
            if isinstance(mixer, AttentionSize):
                keys = min(length / 2, mixer.window or length)
                seconds += 4 * self.tokens * keys * mixer.heads * mixer.head_dim / self.flops
            else:
                seconds += self._over(_DELTA_NET_PASSES * mixer.heads * mixer.value_dim)
        return seconds

    def _between_matmuls(self) -> float:
        """For norms, rotations and gates, which write each matmul's input and read its output, and for the adapters."""
        passes = 1 if self.is_compiled else _UNCOMPILED_PASSES
        adapters = max(
            self._over(self.work.adapted_features / 2), 2 * self.tokens * self.work.adapter_weights / self.flops
        )
        return passes * self._over(self.work.features) + adapters

    def forward(self) -> float:
        return self._matmuls(1) + self._between_matmuls() + self._attention()

    def backward(self) -> float:
        """With the recompute, and with the second forward pass that tiles of the MLP take in any case."""
        work = self.work
        trained, needed = (
            weights / max(1, work.weights) for weights in (work.trained_weights, work.weights - work.last_weights)
        )
        seconds = self._matmuls(1) + self._matmuls(trained, trains=True) + 2 * self._between_matmuls()
        seconds += 2.5 * self._attention()
        again = self._matmuls(needed) + self._between_matmuls()
        seconds += self.recomputed * (again + (0 if self.savers.keeps_attention else self._attention()))
        if self.config.mlp_tile_tokens:
            seconds += (1 - self.recomputed) * 0.8 * again + self._over(0.1 * work.features)
        return seconds

    def head(self) -> float:
        """Each chunk of tokens reads the head, and adds to its gradient. The softmax reads the logits and writes over them."""
        sizes = self.sizes
        chunk = chunk_size(self.config.loss.chunk_tokens, sizes.head_rows, self.tokens, self.planner.device)
        weights = sizes.head_rows * sizes.hidden_size
        matmul = max(2 * chunk * weights / self.flops, weights * sizes.itemsize / self.memory_rate)
        if self.converts_to_fp16:
            matmul += 2 * weights * sizes.itemsize / self.memory_rate
        softmax = self._over(sizes.head_rows * (2 if self.is_compiled else 12))
        return (3 if sizes.head_trains else 2) * matmul * self.tokens / chunk + softmax

    def optimizer(self) -> float:
        """It reads the gradients, and reads and writes the weights and the state."""
        state = self.planner.state_sizes(self.config)
        traffic = 3 * self.sizes.total.shard_gradients + 2 * (state.stored + state.paged)
        if self.savers.step_on_host:
            return traffic / (1e9 * typical_card(HOST).memory_gbps)
        return traffic / self.memory_rate * (1 if compiles(self.config, self.planner.device, self.planner.card) else 10)

    def _moving(self, size: float, place: str) -> float:
        return {"none": 0, "host": size / self.link_rate, "disk": size / _DISK_RATE}[place]

    def fetching(self) -> float:
        """For the weights of one pass to reach the device, from where they rest and from the other shards."""
        total, savers = self.sizes.total, self.savers
        streamed = 1 - self.sizes.resident_weights[savers.resident_blocks] / total.weights
        gathering = (total.weights - total.shard_weights) / self.link_rate
        return self._moving(streamed * total.shard_weights, savers.weights) + gathering

    def waiting(self, forward: float, backward: float) -> float:
        """For the transfers that the step's two passes, which take these times, do not hide."""
        sizes, savers, total, config = self.sizes, self.savers, self.sizes.total, self.config
        kept = (
            config.gradient_accumulation_steps
            * self.tokens
            * savers.recomputed_blocks
            * sizes.hidden_size
            * sizes.itemsize
        )
        inputs = self._moving(kept * (2 if savers.keeps_attention else 1), savers.inputs)
        fetch = self.fetching()
        fetch_again = fetch if config.fsdp_reshard_after_forward or not self.layout.is_sharded else 0
        summed = total.gradients - total.shard_gradients + 2 * total.shard_gradients * (1 - 1 / self.layout.replicas)
        in_backward = fetch_again + inputs + summed / self.link_rate
        state = self._moving(self.planner.state_sizes(config).stored, savers.state)
        written_back = self._moving(total.shard_gradients, savers.weights)
        if "disk" in (savers.state, savers.weights):  # reads and writes take turns
            state, in_backward = 2 * state, in_backward + written_back
        if savers.step_immediately:
            in_backward, after = in_backward + state, 0.0
        else:
            after = state + written_back + 2 * self._moving(total.shard_gradients, savers.pending_gradients)
        if savers.step_on_host and not self.layout.is_sharded:
            after += 3 * self._moving(total.shard_gradients, "host")
        if savers.streamed:  # only the blocks that recompute can hide the transfers of those among them
            forward, backward = self.recomputed * forward, self.recomputed * backward
        return _beyond(max(fetch, inputs), forward) + _beyond(in_backward, backward) + after

    def sharding(self) -> float:
        """For FSDP2's copies into and out of its buffers, and for the collectives of the two tables, which nothing hides."""
        if self.layout.shards == 1:
            return 0
        total, embedding, head = self.sizes.total, self.sizes.embedding, self.sizes.head
        gathers = 2 if self.config.fsdp_reshard_after_forward else 1
        copied = 2 * (gathers * (total.weights + total.shard_weights) + total.gradients)
        exposed = embedding.weights + head.weights + 2 * embedding.gradients + head.gradients
        return copied / self.memory_rate + exposed * (1 - 1 / self.layout.shards) / self.link_rate

    def _generating(self, generation: Generation) -> float:
        """Each decoding step reads the weights and the keys, and waits for any weights that are not on the device."""
        (demand, allotment, fetched), sizes = generation, self.planner.generation_sizes
        if self.savers.weights == "none" and not self.layout.is_sharded and fetched:  # to compare with: memory enough
            allotment, fetched = allotment._replace(slots=demand.slots), 0
        at_once = max(1, allotment.rows * min(1, allotment.slots / demand.slots))
        steps = demand.new_tokens * math.ceil(demand.answers / at_once)
        keys = at_once * (demand.longest - demand.new_tokens / 2) * sizes.slot
        read = (
            self.work.stored_bytes
            + self.sizes.head.weights
            + keys
            + _STATE_PASSES * at_once * sizes.decoding.state_bytes
        )
        arithmetic = 2 * at_once * self.work.weights / self.flops
        step = max(read / self.memory_rate, arithmetic) + self.sizes.blocks * _SMALL_KERNELS_SECONDS
        if fetched:
            place = "disk" if self.savers.weights == "disk" else "host"
            step = max(step, self._moving(fetched, place), self.sizes.blocks * _HOST_SECONDS)
        return steps * step + 2 * demand.prompt_tokens * self.work.weights / self.flops

    def method(self) -> float:
        """For what the method adds to a step: the answers that it samples, and fetching a second model."""
        planner, config, seconds = self.planner, self.config, 0.0
        if planner.method.sampling() and (generation := planner.estimate(config).generation):
            seconds += self._generating(generation)
        sizes = planner.second_sizes_under(config)
        if planner.method.second_model_place_key and sizes and (second := planner.second_model(config)):
            seconds += self._moving(sizes.total.shard_weights, second.config.offload_weights or "none")
            seconds += 2 * self.tokens * config.gradient_accumulation_steps * sizes.arithmetic.weights / self.flops
        return seconds

    def host(self) -> float:
        passes = self.config.gradient_accumulation_steps * self.sizes.blocks * (2 + self.recomputed)
        return passes * _HOST_SECONDS * (1 if self.is_compiled else _UNCOMPILED_PASSES)


def step_seconds(planner: Planner, config: Config, savers: Savers, tokens: int | None = None) -> float:
    """The time of a step whose micro-batches compute that many tokens each. By default their rows are full."""
    time = _StepTime(planner, config, savers, tokens or planner.micro_batch_tokens(config))
    count = config.gradient_accumulation_steps
    forward, backward, optimizer = count * time.forward(), count * (time.head() + time.backward()), time.optimizer()
    waiting = time.waiting(forward, backward + (optimizer if savers.step_immediately else 0))
    return max(forward + backward + optimizer + waiting + time.sharding(), time.host()) + time.method()


def tokens_per_second(planner: Planner, config: Config, savers: Savers) -> float:
    """Over all the ranks."""
    tokens = planner.micro_batch_tokens(config) * config.gradient_accumulation_steps * planner.ranks
    return tokens / step_seconds(planner, config, savers)
