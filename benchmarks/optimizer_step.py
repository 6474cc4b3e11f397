"""8-bit AdamW from memtune, bitsandbytes and torchao: speed of a step, and error against fp32 on real gradients."""

import argparse
import statistics
import time

from benchmarks.harness import hardware, print_table
from memtune import Config, Data, Engine, Model, load_config
from memtune.config.components import load_component

import torch  # isort: skip (after memtune, so that its allocator settings hold for every optimizer)

OPTIMIZERS = ("memtune.optim.AdamW8bit", "bitsandbytes.optim.AdamW8bit", "torchao.optim.AdamW8bit")


def _speeds(device: torch.device) -> dict[str, float]:
    """Million parameters a second for one 4096 x 4096 bf16 tensor: the median of rounds that alternate."""
    optimizers, seconds = {}, {path: [] for path in OPTIMIZERS}  # type: ignore[var-annotated]
    for path in OPTIMIZERS:
        weight = torch.nn.Parameter(torch.randn(4096, 4096, device=device).bfloat16())
        weight.grad = torch.randn_like(weight)
        optimizers[path] = load_component(path)([weight], lr=1e-5), weight
    for _ in range(12):
        for path, (optimizer, weight) in optimizers.items():
            started = time.perf_counter()
            optimizer.step()
            weight[0, 0].item()  # waits for a GPU
            seconds[path].append(time.perf_counter() - started)
    return {path: 4096**2 / 1e6 / statistics.median(times[2:]) for path, times in seconds.items()}


def _real_gradients(config: Config) -> list[dict[str, torch.Tensor]]:
    """From a plain fp32 fine-tune: at each step, those of some rows of the embedding, and of a layer of each kind."""
    data = Data(config)
    model = Model(config, data.vocabulary)
    Engine(model, config)  # loads the weights
    decoder, recorded = model.decoder, []
    optimizer = torch.optim.AdamW(decoder.parameters(), lr=config.optimizer["lr"], fused=True)
    names = (
        "model.embed_tokens.weight",
        "model.layers.2.self_attn.q_proj.weight",
        "model.layers.20.mlp.up_proj.weight",
    )
    for step in data:
        batch = step.batches[0].to(decoder.lm_head.weight.device)
        torch.nn.functional.cross_entropy(decoder(batch)[batch.trained_rows], batch.targets).backward()
        recorded.append({name: decoder.get_parameter(name).grad[:576].clone() for name in names})
        optimizer.step()
        optimizer.zero_grad()
    return recorded


def _change(path: str, gradients: list[torch.Tensor]) -> torch.Tensor:
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = load_component(path)([weight], lr=1e-4, weight_decay=0.0)
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo", help="a data set for the real gradients")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    overrides = [f"dataset.source={arguments.data}", f"max_steps={arguments.steps}", "dataset.max_seq_len=128"]
    recorded = _real_gradients(load_config("smollm2_135M_full", [*overrides, "dtype=fp32", "optimizer.lr=2e-5"]))
    histories = [[step[name] for step in recorded] for name in recorded[0]]
    speeds, rows = _speeds(histories[0][0].device), []
    for path in OPTIMIZERS:
        pairs = [(_change(path, history), _change("torch.optim.AdamW", history)) for history in histories]
        errors = [f"{(change - exact).norm() / exact.norm():.2%}" for change, exact in pairs]
        rows.append([path, f"{speeds[path]:.0f}", f"{speeds[OPTIMIZERS[0]] / speeds[path]:.1f}x", *errors])
    print(hardware())
    print_table(["optimizer", "million parameters/s", "memtune's lead", "error: embedding", "attention", "MLP"], rows)


if __name__ == "__main__":
    main()
