"""Tokens that start several examples are computed once, and nothing else changes."""

import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from memtune import CrossEntropy, Data, Engine, Model, PackedBatch, Run
from memtune.data.batching import prefixes
from memtune.models.bridge import verification
from memtune.models.kernels import attention, delta_rule, example_attention
from memtune.models.kernels.attention import attend
from memtune.models.kernels.attention_options import AttentionOptions
from memtune.models.kernels.example_attention import attend_to_suffix
from tests.support.compiled import traced_only
from tests.support.families import QWEN3_5
from tests.support.processes import on_ranks
from tests.support.tiny import make_model, write_rows
from tests.support.training import LORA, SGD, assert_matches, draw_job, draw_savers, stock_model
from tests.support.trees import count_computed, draw_tree, train_and_count, tree_job

TREES = st.integers().map(lambda seed: draw_tree(random.Random(seed), list(range(9, 20))))


def batch_of(examples):
    return PackedBatch.from_examples([(ids, ids) for ids in examples])


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    TREES,
    st.sampled_from(
        [
            AttentionOptions(),
            AttentionOptions(scale=0.3),
            AttentionOptions(window=5),
            AttentionOptions(window=7, cap=1.5),
            AttentionOptions(cap=2.0),
        ]
    ),
)
def test_attention_on_a_tree_has_the_values_and_gradients_of_its_examples(examples, scores):
    tree = prefixes.prefix_tree(batch := batch_of(examples))
    assert torch.equal(tree.input_ids[tree.rows], batch.input_ids) and torch.equal(
        tree.positions[tree.rows], batch.positions
    )
    assert tree.tokens == prefixes.computed_tokens(prefixes.examples_of(batch)) < batch.tokens
    assert torch.equal(tree.key_rows[tree.run_rows], torch.arange(tree.tokens))
    inputs = [torch.randn(tree.tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example_attention, "WINDOW_QUERIES", 6)
        results = [
            attend(*inputs, tree, scores)[tree.rows],
            attend(*(part[tree.rows] for part in inputs), batch, scores),
        ]
    weights = torch.randn_like(results[0])
    ours, expected = ((out, *torch.autograd.grad(out, inputs, weights)) for out in results)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("has_amx", [False, True])
def test_attention_in_bf16_is_as_close_to_fp32_as_its_rounding_allows(has_amx, monkeypatch):
    monkeypatch.setattr(example_attention, "has_amx", lambda: has_amx)
    tree = prefixes.prefix_tree(batch_of([[9] * 40 + [10] * 30, [9] * 40 + [11] * 50]))
    torch.manual_seed(0)
    *inputs, weights = (torch.randn(tree.tokens, heads, 16).bfloat16() for heads in (4, 2, 2, 4))

    def values_and_gradients(dtype):
        leaves = [part.detach().to(dtype).requires_grad_() for part in inputs]
        out = attend(*leaves, tree, AttentionOptions())
        return out, *torch.autograd.grad(out, leaves, weights.to(dtype))

    for ours, exact in zip(values_and_gradients(torch.bfloat16), values_and_gradients(torch.float32), strict=True):
        assert ours.dtype == torch.bfloat16 and (ours - exact).norm() < 2**-8 * exact.norm()


@pytest.mark.parametrize("window", [None, 5])
def test_the_gpus_call_is_right_for_a_kernel_that_aligns_to_the_last_key_and_keeps_no_gathered_keys(
    window, monkeypatch
):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, cu_q, cu_k, scores):
            ctx.save_for_backward(q, k, v)
            ctx.rest = cu_q, cu_k, scores
            return by_sequence(q, k, v, *ctx.rest)

        @staticmethod
        def backward(ctx, gradient):
            leaves = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
            with torch.enable_grad():
                return *torch.autograd.grad(by_sequence(*leaves, *ctx.rest), leaves, gradient), None, None, None

    def by_sequence(q, k, v, cu_q, cu_k, scores):
        parts = (t.transpose(0, 1)[None].split(cu.diff().tolist(), 2) for t, cu in ((q, cu_q), (k, cu_k), (v, cu_k)))
        return torch.cat([attend_to_suffix(*one, scores) for one in zip(*parts, strict=True)], 2)[0].transpose(0, 1)

    def kernel(q, k, v, cu_q, cu_k, longest_q, longest_k, window_size, scale, enable_gqa):
        assert (longest_q, longest_k) == (cu_q.diff().max(), cu_k.diff().max()) and window_size[1] == 0
        gathered.append(torch.multiprocessing.reductions.StorageWeakRef(k.untyped_storage()))
        return Kernel.apply(q, k, v, cu_q, cu_k, AttentionOptions(window_size[0] + 1 or None, scale))

    gathered, tree = [], prefixes.prefix_tree(batch_of(draw_tree(random.Random(0), list(range(9, 20)))))
    monkeypatch.setattr(attention, "_flash_kernel", lambda: (kernel, True))
    inputs = [torch.randn(tree.tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    results = [
        function(*inputs, tree, AttentionOptions(window)) for function in (attention.variable_length_attention, attend)
    ]
    assert gathered[0].expired()
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in results), atol=1e-4, rtol=1e-4
    )


def test_a_batch_with_little_to_share_is_computed_as_it_is():
    assert prefixes.prefix_tree(batch_of([[0, 5, 6, 7, 8], [0, 9, 6, 7, 8]])) is None
    assert prefixes.prefix_tree(batch_of([[0, 5, 6, 7, 8, *[own] * 200] for own in (9, 10)])) is None
    same = batch_of([[0, 5, 6, 7, 8]] * 2)
    assert prefixes.prefix_tree(same).tokens == 5
    assert prefixes.prefix_tree(dataclasses.replace(same, positions=torch.arange(10))) is None


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(TREES, st.integers(1, 2), st.integers(1, 4))
def test_regrouping_keeps_the_samples_and_no_micro_batch_grows(examples, sample_size, group_size):
    parts = [[np.array(ids) for ids in examples[at : at + sample_size]] for at in range(0, len(examples), sample_size)]
    samples = [prefixes.SampleTokens(number, part, len(part[0]) // 2) for number, part in enumerate(parts)]
    groups = [samples[at : at + group_size] for at in range(0, len(samples), group_size)]
    found, largest = prefixes.regroup(groups, 2), max(sum(sample.tokens for sample in group) for group in groups)
    assert sorted(sample.number for group in found for sample in group) == list(range(len(samples)))
    assert len(found) <= len(groups) and max(map(prefixes._computed, found)) <= largest
    assert max(sum(sample.tokens for sample in group) for group in found) <= 2 * largest
    assert sum(map(prefixes._computed, found)) <= sum(map(prefixes._computed, groups))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_drawn_trees_match_the_plain_loop_under_drawn_savers(bench, device, seed):
    draw = random.Random(seed)
    config = bench.config(*draw_job(draw, bench), *tree_job(bench.folder, draw), *draw_savers(draw), f"device={device}")
    train_and_count(config)
    assert_matches(config)


def _train_each(configs):
    for config in configs:
        train_and_count(config, distributed=True)


@pytest.mark.slow
@pytest.mark.breadth
def test_drawn_trees_match_on_two_ranks(bench):
    draws = [random.Random(seed) for seed in range(3)]
    configs = [bench.config(*draw_job(d, bench), *tree_job(bench.folder, d), *draw_savers(d, ["none"])) for d in draws]
    on_ranks(2, _train_each, configs)
    for config in configs:
        assert_matches(dataclasses.replace(config, batch_size=2 * config.batch_size))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 0.5}),
        ("mistral", {"sliding_window": 9}),
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
        ("mixtral", {"num_local_experts": 2, "sliding_window": 9}),
    ],
)
def test_windows_caps_and_bridged_models_share_too(bench, family, settings):
    source = make_model(bench.folder / "source", family, **settings)
    config = bench.config(*SGD, *tree_job(bench.folder, random.Random(0)), f"model.source={source}", "max_steps=2")
    train_and_count(config)
    trained = stock_model(f"{config.output_dir}/model")
    assert_matches(config, ours={name: tensor.detach() for name, tensor in trained.named_parameters()})


@pytest.mark.slow
def test_compiled_code_shares_too(bench):
    config = bench.config(*SGD, *tree_job(bench.folder, random.Random(0)), "compile=true", "checkpoint_blocks=1")
    with traced_only():
        train_and_count(config)
    assert_matches(config)


def test_a_recipes_own_loss_and_validation_see_what_they_saw_before(bench):
    job, seen = [*SGD, *tree_job(bench.folder, random.Random(1))], {}

    class Own(CrossEntropy):
        def __call__(self, hidden, head, batch):
            seen.setdefault(self.shares, []).append(
                (hidden.detach(), batch.input_ids, batch.trained_rows, batch.lengths)
            )
            return super().__call__(hidden, head, batch) + hidden.square().sum() / 100

    results = {}
    for shares in (True, False):
        config = bench.config(*job, f"share_prefixes={shares}")
        engine, batches, loss = Engine(Model(config), config), next(iter(Data(config))).batches, Own(config)
        loss.shares = shares
        with count_computed() as computed:
            result = engine.train_step(batches, loss)
        results[shares] = result.loss, result.tokens, engine.evaluate([batches], CrossEntropy(config))
        assert (sum(computed) < result.tokens) == shares
    torch.testing.assert_close(seen[True], seen[False], atol=1e-4, rtol=1e-4)
    assert results[True] == pytest.approx(results[False], abs=1e-4)


@pytest.fixture
def labelled(bench):
    """Each row is nearly all one system prompt."""
    return [f"dataset.system_prompt={'one two tea ' * 20}", "dataset.max_seq_len=256", "gradient_accumulation_steps=4"]


def test_a_steps_rows_are_regrouped_and_the_planner_and_preview_follow(bench, command, labelled):
    with Run(config := bench.config(*labelled)) as run:
        data, plain = Data(config), Data(config)
        run.load(Model(config), data, CrossEntropy(config))
        for ours, theirs in zip(data, plain, strict=True):
            assert len(ours.batches) < len(theirs.batches) or len(theirs.batches) == 1
            assert sum(batch.tokens for batch in ours.batches) == sum(batch.tokens for batch in theirs.batches)
            assert max(prefixes.prefix_tree(batch).tokens for batch in ours.batches) <= data.max_tokens
    data = Data(bench.config(*labelled, "gradient_accumulation_steps=1", "batch_size=8", "dataset.packed=false"))
    data.set_sharing(True, regroups=True)
    assert (
        max(prefixes.prefix_tree(step.batches[0]).tokens for step in data)
        <= data.max_tokens
        < 0.6 * 8 * data.longest_row
    )
    assert "% are shared" in command("preview", *bench.arguments(*labelled))[1]


@pytest.mark.parametrize("loss", [None, lambda hidden, head, batch: hidden.sum()], ids=["unnamed", "own"])
def test_a_recipes_own_loss_keeps_its_micro_batches(bench, labelled, loss):
    with Run(config := bench.config(*labelled)) as run:
        engine = run.load(Model(config), data := Data(config), loss)
        assert engine.shares_prefixes
        for ours, theirs in zip(data, Data(config), strict=True):
            assert [batch.input_ids.tolist() for batch in ours.batches] == [
                b.input_ids.tolist() for b in theirs.batches
            ]


def test_regrouping_is_planned_for_only_as_far_as_the_data_shares(bench, labelled):
    rows = write_rows(bench.folder / "rows.jsonl", [{"text": f"{number} tea one two " * 9} for number in range(10, 40)])
    assert Data(bench.config(f"dataset.source={rows}")).training.growth == 1
    assert Data(bench.config(*labelled)).training.growth > 3


def test_a_model_whose_own_check_refuses_sharing_trains_without_it(bench, notices, labelled, monkeypatch):
    monkeypatch.setattr(
        verification,
        "prefix_tree",
        lambda batch: dataclasses.replace(tree := prefixes.prefix_tree(batch), positions=tree.positions * 0),
    )
    config = bench.train(*SGD, *labelled, f"model.source={make_model(bench.folder / 'source', 'olmo2')}", "max_steps=1")
    assert_matches(config)
    assert any("does not go by the positions" in said for said in notices)
    assert any("Without shared prefixes, the predicted peak is" in said for said in notices)


def test_the_plan_counts_the_keys_that_a_gpu_gathers_for_regrouped_rows(command):
    def peak(*overrides):
        job = [
            "--config",
            "llama3_8B_lora",
            "--json",
            "device=cuda",
            "gradient_accumulation_steps=8",
            "mlp_tile_tokens=512",
        ]
        return json.loads(command("plan", *job, *overrides)[1])["peak_memory_bytes"]

    assert peak() > peak("share_prefixes=false") == peak("dataset.source=synthetic")


@pytest.mark.parametrize(
    ("family", "settings", "job", "reason"),
    [
        ("llama", {}, [*LORA, "lora.dropout=0.1"], "dropout"),
        ("llama", {"attention_dropout": 0.1}, [], "dropout"),
        ("mixtral", {"num_local_experts": 2, "output_router_logits": True}, [], "the router's loss"),
        ("bloom", {}, [], "this model's examples cannot be packed"),
    ],
)
def test_where_sharing_would_change_the_result_it_is_off_and_the_run_says_so(
    bench, notices, labelled, family, settings, job, reason
):
    source = make_model(bench.folder / "source", family, **settings)
    with Run(config := bench.config(*labelled, *job, f"model.source={source}")) as run:
        engine = run.load(Model(config), data := Data(config), CrossEntropy(config))
        assert not engine.shares_prefixes and len(next(iter(data)).batches) == 4
    assert sum(f"Prefixes are not shared, since {reason}" in said for said in notices) == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(TREES)
def test_the_delta_rule_on_a_tree_has_the_values_and_gradients_of_its_examples(examples):
    tree = prefixes.prefix_tree(batch := batch_of(examples))
    shapes = (1, 4), (1, 4), (2, 4), (2,), (2,)
    leaves = [torch.randn(tree.tokens, *shape, requires_grad=True) for shape in shapes]
    inputs = delta_rule.DeltaInputs(*leaves[:3], -0.2 * leaves[3].sigmoid(), leaves[4].sigmoid())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(delta_rule.CHUNK_TOKENS, "cpu", 4)
        patch.setitem(delta_rule.SEGMENT_ELEMENTS, "cpu", 96)
        ours = delta_rule.delta_rule(inputs, tree)[tree.rows]
        plain = delta_rule.delta_rule(delta_rule.DeltaInputs(*(part[tree.rows] for part in inputs)), batch)
        weights = torch.randn_like(plain)
        results = [(out, *torch.autograd.grad(out, leaves, weights, retain_graph=True)) for out in (ours, plain)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.breadth(keep="0|1")
def test_a_drawn_tree_through_delta_nets_matches_the_plain_loop_under_drawn_savers(bench, tmp_path, seed):
    draw = random.Random(seed)
    model = make_model(tmp_path / "model", "qwen3_5_text", norm_weight=0.5, **QWEN3_5)
    job = [f"model.source={model}", *tree_job(tmp_path, draw), *SGD, *(LORA if seed % 2 else [])]
    train_and_count(config := bench.config(*job, *draw_savers(draw)))
    assert_matches(config)
