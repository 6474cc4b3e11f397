import copy

import pytest
import torch

from memtune.optim import AdamW, AdamW8bit, eight_bit
from memtune.optim.adamw import BYTE_STATE
from memtune.optim.blockwise import round_into


def run(kind, start, gradients, **options):
    weight = torch.nn.Parameter(start.clone())
    optimizer = kind([weight], **({"compile": False} if kind in (AdamW, AdamW8bit) else {}) | options)
    for gradient in gradients:
        weight.grad = gradient.to(weight.dtype)
        optimizer.step()
    return weight.detach().float() - start.float(), optimizer.state[weight]


@pytest.mark.parametrize(("kind", "tolerance"), [(AdamW, 1e-4), (AdamW8bit, 0.03)])
@pytest.mark.parametrize("shape", [(), (1,), (255,), (257,), (1601, 3), (64, 128), (4097, 257)])
def test_any_size_and_stride_follows_torchs_adamw(kind, tolerance, shape, device):
    torch.manual_seed(0)
    start = torch.randn(shape[::-1], device=device).t() * 0.01  # not contiguous, when it has two dimensions
    gradients = [torch.randn(shape, device=device) + 0.5 for _ in range(4)]
    exact = run(torch.optim.AdamW, start, gradients, weight_decay=0.1)[0]
    assert (run(kind, start, gradients, weight_decay=0.1)[0] - exact).norm() <= tolerance * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_one_compiled_kernel_serves_every_shape_and_rate_and_equals_the_uncompiled_one(kind, device):
    torch.manual_seed(0)

    def moved(shape, lr, compile):
        start = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
        return run(kind, start, [start.float().sin()] * 3, lr=lr, compile=compile)[0]

    moved((99, 99), 1e-2, True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape, lr in (((5000,), 3e-2), ((1601, 7), torch.tensor(2e-2)), ((256, 256), 1e-2), ((4097, 256), 1e-2)):
            assert (moved(shape, lr, True) != moved(shape, lr, False)).float().mean() < 0.002


def test_rounding_is_unbiased_and_leaves_bf16_values_as_they_are():
    values = (
        torch.tensor([0.0, 1.0, -1.0, 1.0001, 0.9999, -3.14159, 2e-20, 7e9, 0.02])
        .repeat_interleave(1 << 16)
        .view(9, -1)
    )
    rounded = torch.empty_like(values, dtype=torch.bfloat16)
    round_into(rounded, values, key=5, compile=False)
    torch.testing.assert_close(rounded.double().mean(1).float(), values[:, 0], rtol=4e-5, atol=0)
    assert all(len(row.unique()) <= 2 for row in rounded.float())
    exact = torch.randn(1 << 18).bfloat16()
    round_into(again := torch.empty_like(exact), exact.float(), key=6, compile=False)
    assert torch.equal(again, exact)


def test_the_rounding_noise_is_the_releases():
    """Or a resumed run would not end with the weights of an unbroken one. The sums are from the released code."""
    weight = torch.nn.Parameter(torch.ones(65536).bfloat16())
    weight.grad, optimizer = torch.ones_like(weight), AdamW([weight], lr=1e-3, compile=False)
    optimizer.step()
    tensors = [weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]]
    rounded_down = [(tensor == tensor.min()).flatten().nonzero() for tensor in tensors]
    assert [places.sum().item() for places in rounded_down] == [557891927, 426345987, 1991888856]


def test_a_bf16_second_moment_decays():
    gradients = [torch.ones(2048)] + [torch.zeros(2048)] * 400
    state = run(AdamW, torch.zeros(2048).bfloat16(), gradients)[1]
    assert state["exp_avg_sq"].dtype == torch.bfloat16
    assert state["exp_avg_sq"].float().mean() == pytest.approx(1e-3 * 0.999**400, rel=0.02)


@pytest.mark.parametrize("case", ["rare tokens", "outliers"])
def test_a_second_moment_never_rounds_to_zero_under_a_first(case):
    torch.manual_seed(0)
    gradients = [torch.randn(512, 32) * 1e-7 for _ in range(60)]
    for gradient in gradients:
        if case == "outliers":
            gradient[::8, 0] = 30.0
        else:
            gradient *= (torch.rand(512, 1) < 0.03) * torch.logspace(0, 7, 512)[torch.randperm(512), None]
    change, state = run(AdamW8bit, torch.zeros(512, 32), gradients)
    mean, square = eight_bit.decode(tuple(state[name] for name in BYTE_STATE))
    assert mean.any() and (square[mean != 0] > 0).all()
    assert change.abs().max() < 1.5 * run(torch.optim.AdamW, torch.zeros(512, 32), gradients)[0].abs().max()


def test_eight_bit_state_takes_about_two_bytes_a_parameter_and_a_step_takes_small_temporaries():
    weight = torch.nn.Parameter(torch.zeros(1 << 22).bfloat16())
    weight.grad, optimizer = torch.ones_like(weight), AdamW8bit([weight], compile=False)
    optimizer.step()
    assert sum(optimizer.state[weight][name].nbytes for name in BYTE_STATE) / weight.numel() < 2.04
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 << 20


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_torchs_schedulers_move_the_weights_at_their_rate(kind, rate):
    weight = torch.nn.Parameter(torch.zeros(5000))
    optimizer = kind([weight], lr=rate(0.1), weight_decay=0, compile=False)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        weight.grad = torch.ones(5000)
        optimizer.step()
        schedule.step()
    assert weight.mean().item() == pytest.approx(-0.175, rel=1e-3)


@pytest.mark.parametrize(("kind", "options"), [(AdamW, {"fp32_state": True}), (AdamW8bit, {})])
def test_a_state_dict_keeps_its_types_and_continues_exactly(kind, options):
    weights = [torch.nn.Parameter(torch.ones(5000).bfloat16()) for _ in range(2)]
    first, second = (kind([weight], compile=False, **options) for weight in weights)
    weights[0].grad = weights[1].grad = torch.randn(5000).bfloat16()
    first.step()
    weights[1].data.copy_(weights[0])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step()
    second.step()
    torch.testing.assert_close(
        [weights[0], first.state[weights[0]]], [weights[1], second.state[weights[1]]], atol=0, rtol=0
    )
