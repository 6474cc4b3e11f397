"""Tiny models whose sizes suit the quantised formats, and a plain straight-through estimator for them."""

import random

import torch
import torch.nn.functional as F

from memtune import CrossEntropy, Data, Engine, Model
from memtune.quant.grids import GRIDS, exact_factors
from tests.support.tiny import make_model
from tests.support.training import draw_savers, examples_of, stock_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
MODELS = {
    "dense": ("llama", {}),
    "experts": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "head_dim": 32,
            "norm_topk_prob": True,
        },
    ),
}


def wide_model(folder, kind="dense", **more):
    family, settings = MODELS[kind]
    return f"model.source={make_model(folder / kind, family, **(WIDE | settings | more))}"


def is_rounded(name):
    return name.endswith(("_proj.weight", "_proj"))


def _adapter(name, tensors, count):
    """A and B for a weight, with a matrix for each expert if there are any."""
    prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
    a, b = tensors.get(f"{prefix}lora_A"), tensors.get(f"{prefix}lora_B")
    if a is None or name.endswith("weight"):
        return a, b
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def plain_gradients(config, trained, batches):
    """Of the tensors in `trained`. Stock `transformers` runs each example with `weight + (rounded - weight).detach()`."""
    model, leaves = stock_model(config.model.source), {name: one.requires_grad_() for name, one in trained.items()}
    weights = {name: leaves.get(name, parameter.detach()) for name, parameter in model.named_parameters()}
    for name in filter(is_rounded, weights):
        merged = exact = weights[name]
        a, b = _adapter(name, leaves, len(merged))
        if a is not None:
            scale = config.lora.alpha / config.lora.rank
            exact_a, exact_b = exact_factors(a.detach(), b.detach(), scale)
            merged, exact = merged + scale * b @ a, merged + exact_b @ exact_a
        rounded = GRIDS[config.quantize_aware].codes_of(exact.detach(), torch.float32).values()
        weights[name] = rounded + (merged - merged.detach())
    examples = [example for batch in batches for example in examples_of(batch)]
    logits = [torch.func.functional_call(model, weights, ids[None]).logits[0, :-1] for ids, _ in examples]
    loss = F.cross_entropy(torch.cat(logits), torch.cat([labels[1:] for _, labels in examples]))
    return loss.item(), dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def assert_gradients_match(bench, job, seed):
    config, found = bench.config(*job, *draw_savers(random.Random(seed))), {}
    engine, batches = Engine(Model(config), config), next(iter(Data(config))).batches
    names = [name for name, parameter in engine.parameters().items() if parameter.trainable]
    for name in names:
        if name.endswith("lora_B"):
            engine.set_tensor(name, 0.03 * torch.randn(engine.parameters()[name].shape))
    loss, expected = plain_gradients(config, {name: engine.tensor(name) for name in names}, batches)
    result = engine.train_step(batches, CrossEntropy(config), on_gradient=lambda n, g: found.update({n: g.clone()}))
    engine.close()
    assert abs(result.loss - loss) < 1e-5 and found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
