"""The activations of native blocks, as formulas. Tests hold them to bytes counted in real runs."""

from collections.abc import Mapping
from typing import NamedTuple

from memtune.models.kernels import delta_rule
from memtune.models.kernels.attention import gathered_bytes, takes_capped_kernel, takes_flash
from memtune.models.kernels.example_attention import WINDOW_QUERIES
from memtune.models.kernels.experts import Experts
from memtune.models.native.architecture import Architecture, AttentionShape, DeltaNetShape, ExpertsShape, Layer
from memtune.models.native.block import Block
from memtune.models.native.norm import takes_fused_kernel
from memtune.models.stages import Footprint, Workload
from memtune.quant.linear import Linear
from memtune.runtime.device import has_gpu_kernels, is_host


class _Part(NamedTuple):
    """The activation bytes of one part of a block, for each token."""

    saved: int  # for the backward pass
    gradients: int  # besides that, at the fullest moment of the part's backward pass


class _BlockFormulas:
    def __init__(self, layer: Layer, block: Block, architecture: Architecture, itemsize: int, work: Workload) -> None:
        self.layer, self.block, self.architecture, self.itemsize, self.work = layer, block, architecture, itemsize, work
        self.hidden = architecture.hidden_size
        self.keeps_less = work.compiled and work.keeps_graphs  # norms' results and gated products are computed again
        # In plain operations a norm keeps its input in fp32. Uncompiled, one whose weight trains also keeps the
        # value before that weight.
        is_fused = work.compiled or takes_fused_kernel(architecture.family.norm_gain, work.device)
        self.norm_input, self.before_weight = itemsize if is_fused else 4, 0
        self.trains_in_full = any(
            module.weight.requires_grad for module in block.mlp.modules() if isinstance(module, Linear)
        )
        if not work.compiled and block.input_layernorm.weight.requires_grad:
            self.before_weight = itemsize if architecture.family.norm_gain == "weight" else 4
        self.norm = self.norm_input + self.before_weight

    def _block_input(self) -> int:
        """Bytes for each token, for the block's input and first norm. The input is kept anyway, so only an fp32 copy adds to it."""
        input_copy = 0 if self.norm_input == self.itemsize else self.norm_input
        normed = 0 if self.keeps_less else self.itemsize
        return self.hidden * (self.itemsize + normed + input_copy + self.before_weight)

    def _attention(self, shape: AttentionShape) -> _Part:
        family, itemsize = self.architecture.family, self.itemsize
        q_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        saved = itemsize * (2 * q_size + 2 * kv_size) + 4 * shape.heads
        if family.qk_norm:
            saved += self.norm * (q_size + kv_size)
        if family.value_norm:
            saved += self.norm_input * kv_size
        if family.gated_attention:
            saved += 3 * itemsize * q_size
        return _Part(saved, itemsize * (2 * q_size + 2 * kv_size + self.hidden) + 12 * self.hidden)

    def _delta_net(self, shape: DeltaNetShape) -> _Part:
        value_size = shape.value_heads * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + value_size
        if self.work.compiled:
            saved = self.itemsize * (3 * channels + 3 * value_size)
        else:  # the convolution keeps its input once more for each tap, if it trains
            taps = shape.kernel_size if self.before_weight else 0
            saved = self.itemsize * (2 + taps) * channels + (12 + 2 * self.itemsize + self.before_weight) * value_size
        gradients = self.itemsize * (2 * channels + 2 * value_size + self.hidden)
        if (
            self.work.gathered_keys
        ):  # on a prefix tree the rule's inputs are sorted, and the convolution's gradient is in fp32
            saved, gradients = saved + self.itemsize * channels, gradients + 8 * channels
        return _Part(saved, gradients)

    def _mlp(self, size: int) -> _Part:
        itemsize, compiled = self.itemsize, self.work.compiled
        saved, gradients = itemsize * size * (3 if compiled else 4), itemsize * size * (2 if compiled else 4)
        if self.keeps_less:
            return _Part(saved - itemsize * size, gradients + itemsize * size)
        if compiled and not self.trains_in_full:  # no weight's gradient holds on to the gated product
            return _Part(saved, itemsize * size)
        if not compiled and has_gpu_kernels(self.work.device):
            # Each operation frees what it saved, and has no temporary.
            return _Part(saved, 2 * itemsize * size)
        return _Part(saved, gradients)

    def _experts(self, shape: ExpertsShape, experts: Experts) -> _Part:
        """The experts' bytes for each token, which is copied once for each expert that it chose."""
        size, hidden, compiled = shape.intermediate_size, self.hidden, self.work.compiled
        trains = any(parameter.requires_grad for parameter in experts.parameters())
        saved = size * (2 if compiled else 4)
        if trains:  # the inputs of both matmuls; compiled code finds the second again
            saved += hidden if compiled else hidden + size
        gradients = hidden + 2 * size if compiled else 2 * hidden + 4 * size
        row_bytes = shape.per_token * self.itemsize
        # A CPU multiplies the rows in fp32.
        converted = 4 * shape.per_token * (hidden + 2 * size) if is_host(self.work.device) else 0
        return _Part(row_bytes * saved + 8 * shape.count, row_bytes * gradients + converted)

    def _after_mixer(self) -> _Part:
        layer, itemsize, hidden, work = self.layer, self.itemsize, self.hidden, self.work
        saved, gradients = self._mlp(layer.intermediate_size + (layer.experts.shared_size if layer.experts else 0))
        for experts in (module for module in self.block.modules() if isinstance(module, Experts)):
            assert layer.experts is not None
            routed = self._experts(layer.experts, experts)
            saved, gradients = saved + routed.saved, max(gradients, routed.gradients)
        saved, gradients = saved + hidden * self.norm, gradients + 2 * itemsize * hidden
        if self.keeps_less:
            gradients += itemsize * hidden
        else:
            saved += itemsize * hidden
        if self.architecture.family.gemma:
            saved += (5 if layer.experts else 2) * self.norm * hidden
        if self.architecture.per_layer_size:
            saved += (self.norm + itemsize) * hidden + 3 * itemsize * self.architecture.per_layer_size
        mask_itemsize = 1 if work.compiled or has_gpu_kernels(work.device) else itemsize
        layers = [module for module in self.block.modules() if isinstance(module, Linear)]
        return _Part(saved + sum(linear.saved_bytes(itemsize, mask_itemsize) for linear in layers), gradients)

    def _attention_workspace(self, shape: AttentionShape, freed: int) -> int:
        """The extra bytes of attention's backward pass. `freed` is what the part after the mixer had saved, which is gone by then."""
        work, itemsize, on_gpu = self.work, self.itemsize, has_gpu_kernels(self.work.device)
        q_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = [0]
        if work.gathered_keys and on_gpu:
            gathered = work.gathered_keys * gathered_bytes(q_size, kv_size, itemsize)
            sizes.append(gathered + work.tokens * (8 * q_size + itemsize * self.hidden) - freed)
        builds_scores = self.architecture.family.sinks and not takes_flash(work.device, itemsize, shape.head_dim)
        if builds_scores or (shape.options.cap and not takes_capped_kernel(work.device, work.compiled)):
            # The scores of a run of queries exist in full, several times over in fp32.
            sizes.append(20 * shape.heads * min(work.longest, WINDOW_QUERIES) * work.longest)
        return max(sizes)

    def footprint(self) -> Footprint:
        shape, work = self.layer.mixer, self.work
        mixer = self._attention(shape) if isinstance(shape, AttentionShape) else self._delta_net(shape)
        after, saved = self._after_mixer(), work.tokens * (self._block_input() + mixer.saved)
        experts = [module for module in self.block.modules() if isinstance(module, Experts)]
        decoding = sum(module.workspace(self.itemsize, work.device) for module in experts)
        if isinstance(shape, AttentionShape):
            mixed_size = shape.heads * shape.head_dim
        else:
            mixed_size = shape.value_heads * shape.value_dim
        if work.mlp_tile_tokens:
            freed = 0
            in_tile = min(work.tokens, work.mlp_tile_tokens) * (after.saved + after.gradients) + decoding
            backward = in_tile + work.tokens * self.itemsize * (self.hidden + mixed_size)
        else:
            freed = work.tokens * after.saved
            saved, backward = saved + freed, work.tokens * after.gradients + decoding
        in_mixer = work.tokens * mixer.gradients - freed
        if isinstance(shape, AttentionShape):
            backward = max(backward, in_mixer, self._attention_workspace(shape, freed))
        else:
            backward = max(backward, in_mixer + delta_rule.workspace(work.tokens, mixed_size, work.device))
        return Footprint(saved, backward, self._early_gradients())

    def _early_gradients(self) -> float:
        """The share of weight gradients built before the MLP's activations are freed: all the MLP's if compiled, and else one."""
        size = self.layer.intermediate_size
        share = 1.0 if self.layer.experts else 3 * size / (3 * size + 2 * self.hidden)
        return share if self.work.compiled or self.layer.experts else share / 3


def _side_bytes(layer: Layer, architecture: Architecture, itemsize: int) -> int:
    """The bytes for each token of a block's side outputs and their gradients."""
    if layer.experts and architecture.has_router_loss:
        return 3 * itemsize * layer.experts.count
    if isinstance(layer.mixer, AttentionShape) and layer.mixer.lends:
        return 4 * itemsize * layer.mixer.kv_heads * layer.mixer.head_dim
    return 0


def decoder_footprint(
    blocks: Mapping[Layer, Block], architecture: Architecture, itemsize: int, starts_train: bool, work: Workload
) -> Footprint:
    """The footprint of the kind of block with the highest peak. `starts_train` says whether the embedding stage trains."""
    kinds = [_BlockFormulas(layer, block, architecture, itemsize, work).footprint() for layer, block in blocks.items()]
    fullest = max(kinds, key=lambda kind: kind.saved + kind.backward)
    side_outputs = work.tokens * sum(_side_bytes(layer, architecture, itemsize) for layer in architecture.layers)
    per_layer = work.tokens * len(architecture.layers) * architecture.per_layer_size
    context = side_outputs + itemsize * per_layer * (2 if starts_train else 1)
    return fullest._replace(context=context, embedding_backward=16 * per_layer if starts_train else 0)
