"""Every causal language model in `transformers` that can be shrunk, trained with savers on, against a plain loop.

Each takes two steps of SGD on packed examples, and its export is compared as `transformers` loads it. A family counts as
shrunk if its tiny model trains in a plain loop. The exit status is 1 if any is wrong, or gives a traceback.
"""

import memtune  # isort: skip (it sets the allocator up before torch loads)

import argparse
import collections
import contextlib
import io
import itertools
import logging
import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.harness import print_table
from memtune.errors import UserError, first_line
from tests.support.tiny import make_data, make_tokenizer
from tests.support.training import SGD, plain_loop, stock_model

_SAVERS = "optimizer_in_bwd=true enable_activation_checkpointing=true offload_weights=disk loss.chunk_tokens=7"
_TOLERANCE = 2e-3  # of the change that training makes
_MOST_PARAMETERS, _SECONDS, _LAYERS = 15_000_000, 120, 4
# The size that a tiny model has, by the names that families give it.
_SMALL = {
    64: "hidden_size n_embd d_model embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size",
    128: "mamba_d_ssm",
    96: "intermediate_size n_inner ffn_dim d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim shared_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size dim_ff expert_ffn_hidden_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads index_n_heads "
    "num_query_groups num_hidden_layers n_layer n_layers num_layers decoder_layers swa_num_attention_heads "
    "swa_num_key_value_heads linear_num_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace eos_token_id n_shared_experts",
    16: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim "
    "mamba_d_state state_size ssm_state_size kv_lora_rank q_lora_rank sliding_window mamba_chunk_size chunk_size d_kv "
    "global_head_dim indexer_head_dim hc_lowrank hidden_size_per_layer_input d_head dim_head attention_head_dim linear_head_dim "
    "o_lora_rank swa_head_dim",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size",
    320: "vocab_size encoder_hash_byte_group_vocab vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size",
    256: "max_position_embeddings n_positions",
    0: "bos_token_id num_kv_shared_layers",
    3: "pad_token_id",
}  # fmt: skip
_ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128, "attention_head_dim": 32}
# Settings that these families need besides.
_OWN = {
    "bailing_hybrid": {"num_expert_group": 1},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    # Dory divides its scales by `initializer_range`. At the usual value, rounding alone changes a step beyond recognition.
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "initializer_range": 0.2},
    "gpt_neo": {"attention_layers": ["global", "local"] * 2, "attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_layers": [], "index_num_heads": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "xlstm": {"embedding_dim": 64, "num_blocks": 4},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 16, "kv_channels": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4},
    "youtu": {"pad_token_id": None},  # `transformers` would set that row of the embedding to zero as it loads
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def _shrunk(settings: dict[str, Any], fills_gaps: bool) -> dict[str, Any]:
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if name in ("per_layer_config", "qk_head_dim"):  # a class works these out from its other sizes
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value, fills_gaps)
        elif (
            name in _SIZES and (type(value) is int or name.endswith("token_id") or (value is None and fills_gaps))
        ) or (name == "intermediate_size" and isinstance(value, list)):
            value = _SIZES[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            value = 0.0
        elif isinstance(value, list) and len(value) == layers:  # an entry for each layer, with each kind if they fit
            value = [
                *value[: _LAYERS - 1],
                next((kind for kind in value if kind not in value[: _LAYERS - 1]), value[-1]),
            ]
        small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small | _OWN.get(settings.get("model_type", ""), {})


def _without_lists(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_lists(value) if isinstance(value, dict) and name.endswith("_config") else value
        for name, value in settings.items()
        if not isinstance(value, list)
    }


def _tiny_config(family: str, fills_gaps: bool, keeps_lists: bool) -> Any:
    """A class may need the sizes that it leaves empty, and may have to work out its lists itself."""
    usual = AutoConfig.for_model(family)
    settings = _shrunk(usual.to_dict(), fills_gaps)
    return type(usual).from_dict(settings if keeps_lists else _without_lists(settings))


def _save(config: Any, folder: Path) -> None:
    with torch.device("meta"):
        shapes = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    if sum(shape.numel() for shape in shapes.values()) > _MOST_PARAMETERS:
        largest = max(shapes, key=lambda name: shapes[name].numel())
        raise ValueError(f"it stays large, with {largest} of {list(shapes[largest].shape)}")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point():  # with norms near 1, sharp attention would magnify fp32's rounding
                parameter.normal_(0.5 if re.search(r"norm|ln_|scale$", name, re.IGNORECASE) else 0, 0.1)
    model.save_pretrained(folder)
    stock_model(folder)(input_ids=torch.arange(9, 99)[None], use_cache=False).logits.sum().backward()
    make_tokenizer().save_pretrained(folder)


def _why_not_shrunk(family: str, folder: Path) -> str | None:
    """Save a tiny model in the folder, or return why none works."""
    for fills_gaps, keeps_lists in itertools.product((False, True), (True, False)):
        try:
            _save(_tiny_config(family, fills_gaps, keeps_lists), folder)
            return None
        except Exception as error:
            reason = " ".join(str(error).split())
    return reason


def _keep_frozen(model: Any) -> None:
    """A table of sines is frozen when its model is built, and the plain loop would train it."""
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(model.config)
    for name, parameter in built.named_parameters():
        if not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)


def _outcome(family: str, folder: Path) -> tuple[str, str]:
    make_data(folder / "chat.jsonl")
    job = [f"model.source={folder}/model", f"dataset.source={folder}/chat.jsonl", "dataset.max_seq_len=128", *SGD]
    job += ["batch_size=1", "gradient_accumulation_steps=2", "max_steps=2", "dtype=fp32", "compile=false", "device=cpu"]
    job.append("optimizer.lr=0.01")  # at a higher rate, the second step of some families magnifies fp32's rounding
    config = memtune.load_config({}, [*job, *_SAVERS.split(), f"output_dir={folder}/run"])
    if reason := _why_not_shrunk(family, folder / "model"):
        return "not shrunk", reason
    try:
        result, route = memtune.train(config), memtune.Model(config).decoder.route
    except UserError as error:
        return "refused", first_line(error)
    first, last, _ = oracle = plain_loop(config, prepare=_keep_frozen)
    ours = dict(stock_model(result / "model").named_parameters())
    change, error = (torch.cat([(one[name] - last[name]).flatten() for name in last]).norm() for one in (first, ours))
    if error < _TOLERANCE * change:
        return "matches", route
    worst = max(last, key=lambda name: (ours[name] - last[name]).norm())
    noise = torch.stack(list(oracle.rounding_errors[1].values())).norm()
    return "WRONG", f"{route}, {error / change:.1%} off, most in {worst}; rounding alone gives {noise / change:.1%}"


def _report(family: str, connection: Connection) -> None:
    torch.set_num_threads(1)
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
        with (
            contextlib.redirect_stdout(quiet),
            contextlib.redirect_stderr(quiet),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                outcome = _outcome(family, Path(folder).absolute())
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                outcome = "TRACEBACK", f"{first_line(error)} ({Path(place.filename).name}, line {place.lineno})"
        connection.send(outcome)


def _in_own_process(family: str) -> tuple[str, str]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_report, args=(family, theirs))
    process.start()
    process.join(_SECONDS)
    process.kill()
    return ours.recv() if ours.poll() else ("TRACEBACK", "it crashed, or did not end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    logging.disable(logging.WARNING)
    transformers.LlamaForCausalLM, memtune.train  # noqa: B018 (imported once, and not in each process)
    counts = collections.Counter[str]()
    for family in parser.parse_args().families:
        outcome, detail = _in_own_process(family)
        print(f"{family}: {outcome} ({detail[:200]})", flush=True)
        counts[f"{outcome}, {detail}" if outcome == "matches" else outcome] += 1
    print_table(["outcome", "families"], [list(pair) for pair in counts.most_common()])
    sys.exit(bool(counts["WRONG"] or counts["TRACEBACK"]))


if __name__ == "__main__":
    main()
