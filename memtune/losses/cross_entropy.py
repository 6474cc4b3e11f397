"""The head and the cross-entropy fused, a chunk of trained tokens at a time, so that full logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from memtune.config.schema import Config
from memtune.data.batch import PackedBatch
from memtune.models.linear import add_weight_gradient, linear
from memtune.models.staged import Head
from memtune.runtime.compiler import Compiled


def eager_elements(device: torch.device) -> int:
    """Uncompiled, the softmax takes fp32 temporaries, so it runs on this many logits at a time."""
    return 1 << (24 if device.type == "cuda" else 22)


def chunk_size(setting: Any, vocabulary: int, tokens: int, device: torch.device) -> int:
    """Tokens whose logits exist at once. Each chunk reads the whole head, so `auto` keeps chunks large enough to
    hide that: about 256 MiB of bf16 logits on a GPU, and 64 MiB on a CPU."""
    if setting == "auto":
        setting = max(128, (1 << (25 if device.type == "cpu" else 27)) // vocabulary)
    return max(1, min(setting or tokens, tokens))


def _in_one_kernel(logits: torch.Tensor, targets: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Each token's loss. `logits` [tokens, vocabulary] is replaced by the gradient of their sum times `scale`."""
    wide = logits.float()
    log_sum = wide.logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    losses = log_sum[:, 0] - torch.where(is_target, wide, 0).sum(-1)
    logits.copy_(((wide - log_sum).exp() - is_target.float()) * scale)
    return losses


def _in_small_steps(logits: torch.Tensor, targets: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The same for uncompiled code, where each operation above would make an fp32 tensor of all the logits."""
    losses = []
    step = max(1, eager_elements(logits.device) // logits.shape[1])
    for part, wanted in zip(logits.split(step), targets[:, None].split(step), strict=True):
        log_probabilities = part.log_softmax(-1, dtype=torch.float32)
        losses.append(-log_probabilities.gather(1, wanted)[:, 0])
        probabilities = log_probabilities.exp_()
        part.copy_(probabilities.scatter_(1, wanted, probabilities.gather(1, wanted) - 1).mul_(scale))
        del log_probabilities, probabilities
    return torch.cat(losses)


_compiled = Compiled(_in_one_kernel, fallback=_in_small_steps)


class _Settings(NamedTuple):
    chunk_tokens: int
    softmax: Callable[..., torch.Tensor]
    learning: bool


class _Chunked(torch.autograd.Function):
    """Gradients are found in the forward pass, while each chunk's logits exist, so no product is done twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, targets: Any, head: Any, settings: Any, *trained: Any) -> torch.Tensor:
        chunk, softmax, learning = settings
        total = hidden.new_zeros((), dtype=torch.float32)
        ctx.scale = scale = torch.ones_like(total) if head.loss_scale is None else head.loss_scale
        ctx.found = found = [torch.zeros_like(tensor) for tensor in (hidden, *trained)] if learning else []
        # A plain head's gradient is summed in place. Autograd would build another the size of the weight per chunk.
        layer, direct = head.projection, head.is_plain and bool(trained)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            with torch.set_grad_enabled(learning):
                x = hidden[rows].detach().requires_grad_(learning)
                raw = linear(x, layer.weight.detach(), layer.out_features) if direct else head(x)
                logits = head.shape_logits(raw) if direct else raw
            gradient = logits.detach()  # once the softmax has run
            total += softmax(gradient, targets[rows].clone(), scale).sum()
            if learning:
                if logits is not raw:
                    (gradient,), logits = torch.autograd.grad(logits, raw, gradient), raw
                parts = torch.autograd.grad(logits, [x] if direct else [x, *trained], gradient)
                found[0][rows] = parts[0]
                if direct:
                    add_weight_gradient(found[1], gradient, x)
                for summed, part in zip(found[1:], parts[1:], strict=False):
                    summed += part
            del logits, gradient, raw
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        found, ctx.found = ctx.found, None  # with no other owner, autograd adopts the tensors instead of copying them
        # The engine's own tensor arrives here unless a recipe has weighted this loss, so no value has to be read back.
        if scale is not ctx.scale:
            for tensor in found:
                _rescale(tensor, scale / ctx.scale)
        return (found[0], None, None, None, *found[1:])


def _rescale(tensor: torch.Tensor, factor: torch.Tensor) -> None:
    """Multiply by an fp32 scalar that is not first rounded to the tensor's type, which would bias every element."""
    for part in tensor.view(-1).split(eager_elements(tensor.device)):
        part.copy_(part.float().mul_(factor))


class CrossEntropy:
    """The summed next-token loss of a batch's trained tokens. The engine divides it by the step's token count."""

    def __init__(self, config: Config) -> None:
        self._config = config  # read at each call, since a memory budget may yet choose the chunks

    def __call__(self, hidden: torch.Tensor, head: nn.Module, batch: PackedBatch) -> torch.Tensor:
        """`hidden` is [tokens, width], and `head` maps such rows to logits."""
        assert isinstance(head, Head)
        vocabulary = head.projection.out_features if head.projection else hidden.shape[1]
        chunk = chunk_size(self._config.loss.chunk_tokens, vocabulary, batch.trained_tokens, hidden.device)
        # On a CPU the softmax is a few percent of the head's products, and fusing it does not repay the compile.
        softmax = _compiled if self._config.compile and hidden.is_cuda else _in_small_steps
        settings = _Settings(chunk, softmax, torch.is_grad_enabled())
        trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
        return _Chunked.apply(hidden.index_select(0, batch.trained_rows), batch.targets, head, settings, *trained)
