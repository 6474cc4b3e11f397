"""What the wrapper must know about an optimizer class: known for three libraries, and found by trial for others."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from memtune.config.components import accepts, load_component
from memtune.config.schema import Config
from memtune.errors import UserError, first_line, notice
from memtune.optim.adamw import AdamW, AdamW8bit
from memtune.runtime.device import has_fp8, is_present

_NEVER = 1 << 62
_SET_BY_CONFIG = {
    "min_8bit_size": "min_size_for_low_bit",
    "stochastic_rounding": "stochastic_rounding",
    "bf16_stochastic_round": "stochastic_rounding",
    "seed": "seed",
    "compile": "compile",
}


@dataclass(frozen=True)
class OptimizerKind:
    component: type
    arguments: dict[str, Any]
    library: str  # memtune, bitsandbytes, torchao or other
    moments: int  # state tensors that have an element for each weight
    bits: int | None  # of such an element; None when it follows the weights
    elementwise: bool = True  # any slice of a tensor can be stepped alone
    separable: bool = True  # a whole tensor can be stepped alone
    paged: bool = False

    @property
    def low_bit(self) -> bool:
        return self.bits is not None and self.bits < 16

    @property
    def joinable(self) -> bool:
        """Whether the form of its state is known, so that a joined piece's can be cut apart for a checkpoint."""
        return self.library != "other" or self.component.__module__.startswith("torch.")

    @property
    def rate(self) -> float | None:
        default = getattr(inspect.signature(self.component).parameters.get("lr"), "default", None)
        return self.arguments.get("lr", default if isinstance(default, int | float) else None)

    def unpaged(self) -> "OptimizerKind":
        """The twin with ordinary state. Paged memory is never freed, so scratch states must not take any."""
        if not self.paged:
            return self
        twin = load_component(f"bitsandbytes.optim.{self.component.__name__.removeprefix('Paged')}")
        arguments = {name: value for name, value in self.arguments.items() if name != "is_paged"}
        return dataclasses.replace(self, component=twin, arguments=arguments, paged=False)

    def create(self, groups: list[dict[str, Any]], full_precision: bool) -> torch.optim.Optimizer:
        component, arguments = self.component, dict(self.arguments)
        if full_precision and self.library == "memtune":
            groups = [{**group, "fp32_state": True} for group in groups]
        elif self.low_bit and self.library != "torchao":  # the wrapper has judged the size, by the whole tensor's
            arguments["min_8bit_size"] = _NEVER if full_precision else 0
        elif full_precision and self.library == "torchao":  # it has no switch, and torch's own does the same sums
            twin = inspect.signature(component).parameters
            names = ("lr", "betas", "eps", "weight_decay", "amsgrad")
            arguments = {name: arguments.get(name, twin[name].default) for name in names}
            component = torch.optim.AdamW if "AdamW" in component.__name__ else torch.optim.Adam
        try:
            return component(groups, **arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"{self.component.__name__} refuses its settings: {first_line(error)}") from error

    def step(self, optimizer: Any) -> None:
        """One step of an optimizer that `create` made, with no wait for the device."""
        if self.library != "bitsandbytes" or not hasattr(optimizer, "update_step"):
            optimizer.step()
            return
        # Its own `step` makes these calls, and then synchronises the whole device after each tensor. Its kernels are in
        # order on torch's stream, so only a host that reads paged state needs that, as a checkpoint does.
        for group_index, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(group["params"]):
                if tensor.grad is not None:
                    if not optimizer.state[tensor]:
                        optimizer.init_state(group, tensor, group_index, index)
                    optimizer.prefetch_state(tensor)
                    optimizer.update_step(group, tensor, group_index, index)


def describe(config: Config, device: torch.device) -> OptimizerKind:
    """The configured optimizer, as it will run on `device`."""
    kind = _describe(config, device)
    if kind.library != "other":  # let it refuse bad arguments now, not at the first step. Others have had a trial.
        kind.create([{"params": [torch.zeros(2, 2)]}], full_precision=False)
    return kind


def _describe(config: Config, device: torch.device) -> OptimizerKind:
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in config.optimizer.items()}
    component = load_component(arguments.pop("_component_"))
    library = component.__module__.partition(".")[0]
    if issubclass(component, AdamW):
        library = "memtune"
    for argument in (
        arguments.keys() & _SET_BY_CONFIG.keys() if library in ("memtune", "bitsandbytes", "torchao") else ()
    ):
        raise UserError(f"Remove optimizer.{argument}: the top-level {_SET_BY_CONFIG[argument]} sets it.")
    if library == "memtune":
        settings = {"stochastic_rounding": config.stochastic_rounding, "seed": config.seed, "compile": config.compile}
        arguments |= {name: value for name, value in settings.items() if accepts(component, name)}
        bits = 8 if issubclass(component, AdamW8bit) else 32 if arguments.get("fp32_state") else None
        return OptimizerKind(component, arguments, library, 2, bits)
    if library == "torchao":
        if "Fp8" in component.__name__ and not has_fp8(device):
            raise UserError(f"{component.__name__} needs an Ada or Hopper GPU, or newer. Use memtune.optim.AdamW8bit.")
        if config.min_size_for_low_bit < 4096:
            notice("torchao keeps 32-bit state below 4,096 elements, whatever min_size_for_low_bit says.")
        bits = 4 if "4bit" in component.__name__ else 8
        return OptimizerKind(component, arguments, library, 3 if arguments.get("amsgrad") else 2, bits)
    if library == "bitsandbytes":
        return _describe_bitsandbytes(component, arguments, device)
    # Not SGD: on a CPU, torch 2.13's fused kernel leaves most of a bf16 tensor unchanged.
    fusable = component in (torch.optim.AdamW, torch.optim.Adam) and device.type in ("cpu", "cuda")
    if fusable and not arguments.keys() & {"fused", "foreach", "differentiable"}:
        arguments["fused"] = True
    return _describe_by_trial(OptimizerKind(component, arguments, "other", 0, None), device)


def _describe_bitsandbytes(component: type, arguments: dict[str, Any], device: torch.device) -> OptimizerKind:
    name = component.__name__
    paged = name.startswith("Paged") or bool(arguments.get("is_paged"))
    moments = 3 if "AdEMAMix" in name else 2 if "Adam" in name or "LAMB" in name else 1
    bits = 8 if "8bit" in name or arguments.get("optim_bits") == 8 else 32
    by_norm = "LAMB" in name or "LARS" in name
    kind = OptimizerKind(component, arguments, "bitsandbytes", moments, bits, elementwise=not by_norm, paged=paged)
    if paged and device.type != "cuda":
        kind = kind.unpaged()
        notice(
            f"Paging needs the optimizer to step on CUDA. Using {kind.component.__name__}, which gives the same weights."
        )
    return kind


def _describe_by_trial(kind: OptimizerKind, device: torch.device) -> OptimizerKind:
    """Step two small matrices together, apart, and in flat halves, and see which ways agree."""
    if kind.component.__module__.startswith("torch.") or not is_present(device):
        device = torch.device("cpu")  # only another library's class may need the GPU, and a plan may have none
    generator = torch.Generator().manual_seed(0)
    spread = torch.logspace(-2, 1, 2 * 64 * 128).view(2, 64, 128)
    start, *gradients = (torch.randn(2, 64, 128, generator=generator).mul(spread).to(device) for _ in range(5))

    def moved(parts: Any, together: bool) -> tuple[torch.Tensor, int]:
        weights = [part.clone() for part in parts(start)]
        optimizers = [kind.create([{"params": some}], False) for some in ([weights] if together else zip(weights))]
        for gradient in gradients:
            for weight, part in zip(weights, parts(gradient), strict=True):
                weight.grad = part.clone()
            for optimizer in optimizers:
                optimizer.step()
        state = optimizers[0].state[weights[0]].values()
        moments = sum(isinstance(value, torch.Tensor) and value.numel() == weights[0].numel() for value in state)
        return torch.cat([weight.flatten() for weight in weights]) - start.flatten(), moments

    def agrees(parts: Any) -> bool:
        try:
            return bool((moved(parts, together=False)[0] - whole).norm() <= 1e-3 * whole.norm())
        except Exception:  # it cannot take such tensors at all
            return False

    try:
        whole, moments = moved(torch.unbind, together=True)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"{kind.component.__name__} cannot take a plain step: {first_line(error)}") from error
    separable = agrees(torch.unbind)
    elementwise = separable and agrees(lambda tensor: tensor.flatten().chunk(4))
    return OptimizerKind(kind.component, kind.arguments, "other", moments, None, elementwise, separable)
