"""Any other optimizer class, torch's own among them. A trial on two small matrices shows how it can be stepped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from memtune.config.schema import Config
from memtune.errors import UserError, first_line
from memtune.optim.backends.base import Backend
from memtune.optim.pieces import Piece
from memtune.runtime.device import HOST, is_present

Cut = Callable[[torch.Tensor], Sequence[torch.Tensor]]  # from the two matrices to the parameters that are stepped


class GenericBackend(Backend):
    def __init__(self, component: type, arguments: dict[str, Any], config: Config, device: torch.device) -> None:
        super().__init__(component, arguments, config, device)
        # Not SGD: on a CPU, torch 2.13's fused kernel leaves most of a bf16 tensor unchanged.
        fusable = component in (torch.optim.AdamW, torch.optim.Adam) and device.type in ("cpu", "cuda")
        if fusable and not arguments.keys() & {"fused", "foreach", "differentiable"}:
            self.arguments["fused"] = True
        if self.arguments.get("fused"):
            self.temporaries = 0
        self.joinable = component.__module__.startswith("torch.")
        # Only another library's class may need the GPU, and a plan may have none.
        self._trial(HOST if self.joinable or not is_present(device) else device)

    def _trial(self, device: torch.device) -> None:
        """Step the matrices together, apart, and in flat halves, and see which ways agree."""
        generator = torch.Generator().manual_seed(0)
        spread = torch.logspace(-2, 1, 2 * 64 * 128).view(2, 64, 128)
        start, *gradients = (torch.randn(2, 64, 128, generator=generator).mul(spread).to(device) for _ in range(5))

        def change(cut: Cut, together: bool) -> tuple[torch.Tensor, int]:
            """How far the weights moved, and how many moments the optimizer kept."""
            weights = [part.clone() for part in cut(start)]
            groups = [weights] if together else [[weight] for weight in weights]
            optimizers = [self.create([{"params": group}]) for group in groups]
            for gradient in gradients:
                for weight, part in zip(weights, cut(gradient), strict=True):
                    weight.grad = part.clone()
                for optimizer in optimizers:
                    optimizer.step()
            state = optimizers[0].state[weights[0]].values()
            moments = [
                value for value in state if isinstance(value, torch.Tensor) and value.numel() == weights[0].numel()
            ]
            return torch.cat([weight.flatten() for weight in weights]) - start.flatten(), len(moments)

        def distance(cut: Cut) -> float | None:
            """From the change of the two together. None if the optimizer cannot take such tensors at all."""
            try:
                moved, _ = change(cut, together=False)
            except Exception:
                return None
            return float((moved - expected).norm() / expected.norm().clamp(min=1e-30))

        try:
            expected, self.moments = change(torch.unbind, together=True)
        except (TypeError, RuntimeError) as error:
            raise UserError(f"{self.name} cannot take a plain step: {first_line(error)}") from error
        apart, flat = distance(torch.unbind), distance(lambda tensor: tensor.flatten().chunk(4))
        self.separable = apart is not None and apart <= 1e-3
        self.elementwise = self.separable and flat is not None and flat <= 1e-3
        self.matrices_only = flat is None

    def step_workspace(self, bucket: list[Piece], compiled: bool) -> int:
        if not self.matrices_only:
            return super().step_workspace(bucket, compiled)
        # As Muon does: the update, and for its iterations two bf16 copies of that and two of its smaller square.
        iterations = max(8 * piece.size + 4 * min(piece.shard.shape) ** 2 for piece in bucket)
        return self._upcast_bytes(bucket) + iterations
