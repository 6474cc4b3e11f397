"""A training step of Llama 3.1 8B's shape at 2 x 2,048 tokens."""

import pytest
import torch

from memtune import CrossEntropy, Data, Engine, LogitsLoss, PackedBatch
from memtune.config.sizes import MiB
from memtune.doctor.speed import ThrowawayModel
from memtune.optim.bucket import Bucket
from memtune.runtime.compiler import why_uncompiled
from memtune.runtime.fast_kernels import Kernel, using
from tests.cuda.steps import (
    BLOCKS,
    assert_plan_holds,
    compiles_here,
    forget_compiled_graphs,
    last_step,
    short_config,
)
from tests.support.compiled import graphs_so_far

TOKENS, WIDTH, VOCABULARY = 4096, 4096, 128256
BLOCK_WEIGHTS = 218_112_000
TABLE_WEIGHTS = VOCABULARY * WIDTH
LINK_BYTES_A_SECOND, FLOPS = 25e9, 165e12


@pytest.mark.every_card
@pytest.mark.parametrize(
    ("name", "graphs", "launches", "uncompiled_launches"),
    # The graphs are a block's two parts and the loss, and memtune's optimizer in a full fine-tune.
    [("llama3_8B_lowmem", 4, 500, 30000), ("llama3_8B_lora", 3, 850, 9000), ("llama3_8B_qlora", 3, 1100, 9000)],
)
def test_the_main_jobs_compile_keep_to_their_plan_and_sync_once(name, graphs, launches, uncompiled_launches, notices):
    forget_compiled_graphs()
    before, step = graphs_so_far(), last_step(name)
    assert_plan_holds(step)
    assert graphs_so_far() - before == (graphs if compiles_here() else 0)
    assert any("Running uncompiled" in said for said in notices) != compiles_here()
    if step.work:
        assert step.work.syncs == 1
        assert step.work.launches <= (launches if compiles_here() else uncompiled_launches)


@pytest.mark.parametrize(
    "job",
    [
        "llama3_8B_full",
        "llama3_8B_full enable_activation_checkpointing=false",
        "llama3_8B_full checkpoint_blocks=2 gradient_accumulation_steps=2",
        "llama3_8B_full offload_optimizer=host",
        "llama3_8B_lowmem compile=false",
        "llama3_8B_lowmem enable_activation_offloading=true mlp_tile_tokens=1024 loss.chunk_tokens=256",
        "llama3_8B_lowmem gradient_accumulation_steps=3",
        "llama3_8B_lowmem clip_grad_norm=1",
        "llama3_8B_lowmem model.overrides.tie_word_embeddings=true",
        "llama3_8B_offload",
        "llama3_8B_offload clip_grad_norm=1",
        "llama3_8B_lora enable_activation_checkpointing=false",
        "llama3_8B_lora lora.use_dora=true lora.dropout=0.1",
        "llama3_8B_qlora offload_weights=host",
        "llama3_8B_qlora keep_attention=true",
        "llama3_8B_lora keep_attention=true checkpoint_blocks=3",
        "llama3_8B_lora offload_weights=host resident_blocks=3 checkpoint_blocks=2",
        "llama3_8B_lora matmul_dtype=fp8 checkpoint_blocks=0",
    ],
)
def test_each_saver_keeps_to_its_plan_and_syncs_once(job):
    step = last_step(*job.split())
    assert_plan_holds(step)
    assert step.work is None or step.work.syncs == 1
    assert not compiles_here() or why_uncompiled(torch.device("cuda")) is None


@pytest.mark.parametrize(
    "savers", ["offload_optimizer=disk offload_weights=disk", "optimizer_step_on=host optimizer=torch.optim.AdamW"]
)
def test_savers_that_work_on_the_host_keep_to_their_plan(savers):
    """With SmolLM2's shape, since here the host really writes and steps."""
    assert_plan_holds(last_step("smollm2_135M_lowmem", "compile=false", "batch_size=4", *savers.split()))


@pytest.mark.parametrize("overrides", [[], ["clip_grad_norm=1"]])
def test_a_streamed_run_fits_the_card_that_its_plan_names(overrides):
    device = torch.device("cuda")
    room = last_step("llama3_8B_offload", *overrides).plan.device_needs(device) - 1024 * MiB  # less the CUDA context
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert last_step("llama3_8B_offload", *overrides).reserved <= room
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.null_gpu
def test_nothing_is_copied_that_need_not_be():
    weights = 2 * (BLOCKS * BLOCK_WEIGHTS + 2 * TABLE_WEIGHTS)
    state, inputs = weights * (1 + 4 / 256), 2 * BLOCKS * TOKENS * WIDTH
    lowmem, offload, lora = (last_step(f"llama3_8B_{name}").work for name in ("lowmem", "offload", "lora"))
    assert (lowmem.bytes_to_card, lowmem.bytes_to_host) == pytest.approx((state, state), abs=MiB)
    # Blocks are read for each pass. The head is read once, and so is the embedding, which stays between two steps.
    # The last block's input stays too.
    assert offload.bytes_to_card == pytest.approx(
        state + inputs * (1 - 1 / BLOCKS) + weights + 2 * BLOCKS * BLOCK_WEIGHTS, abs=MiB
    )
    assert offload.bytes_to_host == pytest.approx(state + inputs + weights, abs=MiB)
    assert lora.bytes_to_card < MiB and lora.bytes_to_host == 8  # the batch, and the loss with its norm


@pytest.mark.null_gpu
def test_a_blocks_copies_hide_behind_its_matmuls_or_each_other():
    """On the simulated clock, so it does not depend on this machine."""

    def four_more_blocks(name):
        return last_step(name, blocks=8).work.since(last_step(name, blocks=4).work)

    lowmem, offload = four_more_blocks("llama3_8B_lowmem"), four_more_blocks("llama3_8B_offload")
    assert lowmem.seconds == pytest.approx(lowmem.flops / FLOPS, rel=0.01)
    assert offload.seconds == pytest.approx(offload.bytes_to_card / LINK_BYTES_A_SECOND, rel=0.03)


@pytest.mark.null_gpu
@pytest.mark.parametrize("name", ["llama3_8B_lowmem", "llama3_8B_lora"])
def test_a_recompute_skips_the_last_matmul(name):
    with using(Kernel.ADAPTER_MATMUL, False):  # the stub by itself counts only cuBLAS
        plain, recomputing = (last_step(name, f"checkpoint_blocks={count}").work for count in (0, BLOCKS))
    skipped = 14336 * WIDTH
    assert recomputing.flops - plain.flops == pytest.approx(2 * TOKENS * BLOCKS * (BLOCK_WEIGHTS - skipped), rel=0.01)


@pytest.mark.null_gpu
def test_the_loss_rescales_the_heads_gradient_only_when_a_recipe_weights_it():
    fused = CrossEntropy(short_config("llama3_8B_lowmem"))
    as_it_is, wrapped, weighted = (
        last_step("llama3_8B_lowmem", loss=loss).work.launches
        for loss in (fused, lambda *inputs: fused(*inputs), lambda *inputs: 0.5 * fused(*inputs))
    )
    assert as_it_is == wrapped < weighted - 50


@pytest.mark.null_gpu
@pytest.mark.parametrize(
    "optimizer", ["memtune.optim.AdamW8bit", "memtune.optim.AdamW", "bitsandbytes.optim.AdamW8bit"]
)
def test_screening_the_gradients_adds_no_pass_over_them(optimizer, monkeypatch):
    screened = last_step("llama3_8B_lowmem", f"optimizer={optimizer}").work
    step = Bucket.step
    monkeypatch.setattr(Bucket, "step", lambda *arguments: step(*arguments[:-1]))  # without its `faults`
    unscreened = last_step("llama3_8B_lowmem", f"optimizer={optimizer}").work
    assert (screened.launches, screened.syncs) == (unscreened.launches, 1)


def test_other_lengths_and_validation_compile_nothing_more():
    config = short_config("llama3_8B_lowmem", "checkpoint_blocks=1", blocks=2)
    engine, loss = Engine(ThrowawayModel(config), config), CrossEntropy(config)
    engine.train_step(next(iter(Data(config))).batches, loss)
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ((3000, 900), (17, 5, 200), (2,)):
            batch = PackedBatch.from_examples([([7] * length, [7] * length) for length in lengths])
            engine.train_step([batch], loss, lr_factor=1 / len(lengths))
            engine.evaluate([[batch]], loss)
    assert not compiles_here() or why_uncompiled(engine.device) is None


@pytest.mark.parametrize("quantized", [False, True])
def test_an_adapter_makes_no_tensor_of_full_width(quantized):
    if not compiles_here():
        pytest.skip("this card converts each operand to fp16")
    config = short_config("llama3_8B_lora", f"lora.quantize_base={quantized}", blocks=1)
    layer = Engine(ThrowawayModel(config), config).model.decoder.get_submodule("model.layers.0.mlp.up_proj")
    x = torch.zeros(TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def growth(function):
        function()  # cuBLAS takes its workspace
        x.grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    out = layer(x)
    gradient, expanded = torch.zeros_like(out), 2 * layer.in_features * layer.out_features * quantized
    assert growth(lambda: layer(x)) < out.nbytes + expanded + 16 * MiB
    assert growth(lambda: out.backward(gradient, retain_graph=True)) < x.nbytes + expanded + 16 * MiB


@pytest.mark.null_gpu
def test_a_streamed_block_with_adapters_is_fetched_twice_and_a_resident_one_never():
    steps = [last_step("llama3_8B_lora", "offload_weights=host", f"resident_blocks={count}") for count in (0, 2)]
    block = 2 * 218_112_000
    assert steps[0].work.bytes_to_card - steps[1].work.bytes_to_card == pytest.approx(2 * 2 * block, rel=0.02)
    for step in steps:
        assert_plan_holds(step)


def test_a_function_of_the_logits_peaks_as_planned_and_as_the_built_in_loss_does():
    def smoothed(logits, targets):
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
        return losses + 1e-4 * logits.logsumexp(-1).square()

    built_in = last_step("llama3_8B_qlora", blocks=32)
    own = last_step("llama3_8B_qlora", blocks=32, loss=LogitsLoss(short_config("llama3_8B_qlora"), smoothed))
    assert own.peak == pytest.approx(own.plan.device.total, rel=0.05)
    assert own.peak == pytest.approx(built_in.peak, rel=0.05)
    assert not own.work or own.work.syncs == 1


def test_a_recipes_own_functions_keep_the_peak_and_the_one_sync():
    def on_gradient(name, gradient):
        squares.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        gradient.mul_(0.5)

    def on_embeddings(embeddings, batch):
        lengths = batch.cu_seqlens.diff()
        return (
            embeddings
            + torch.rand_like(embeddings) / lengths.repeat_interleave(lengths, output_size=batch.tokens)[:, None]
        )

    plain, squares = last_step("llama3_8B_lowmem", blocks=32), []
    own = last_step("llama3_8B_lowmem", blocks=32, on_gradient=on_gradient)
    assert own.peak == pytest.approx(plain.peak, rel=0.001) and len(squares) == 3 * (32 * 9 + 3)
    edited = last_step("llama3_8B_lowmem", on_embeddings=on_embeddings)
    assert_plan_holds(edited)
    assert not own.work or own.work.syncs == edited.work.syncs == 1


@pytest.mark.parametrize(
    "job",
    [
        "llama3_8B_lowmem quantize_aware=int4",
        "llama3_8B_qlora quantize_aware=q4_0",
        "qwen3_30B_A3B_qlora quantize_aware=int4",
    ],
)
def test_training_through_a_rounding_keeps_to_its_plan(job):
    step = last_step(*job.split())
    assert_plan_holds(step)
    assert step.work is None or step.work.syncs == 1 or not compiles_here()
