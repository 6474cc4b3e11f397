"""Every causal language model in `transformers` that can be shrunk, trained with savers on, against a plain loop.

Each takes two steps of SGD on packed examples, and its export is compared as `transformers` loads it. A family counts as
shrunk if its tiny model trains in a plain loop. The exit status is 1 if any is wrong, or gives a traceback.
"""

import memtune  # isort: skip (it sets the allocator up before torch loads)

import argparse
import collections
import contextlib
import copy
import io
import logging
import multiprocessing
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
_MOST_PARAMETERS, _SECONDS, _LAYERS = 5_000_000, 90, 4
# The size that a tiny model has, by the names that families give it.
_SMALL = {
    64: "hidden_size n_embd d_model embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm",
    96: "intermediate_size n_inner ffn_dim d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim shared_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace eos_token_id",
    16: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim "
    "mamba_d_state state_size ssm_state_size kv_lora_rank q_lora_rank sliding_window mamba_chunk_size chunk_size d_kv "
    "global_head_dim indexer_head_dim hc_lowrank hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size",
    320: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions",
    0: "bos_token_id num_kv_shared_layers",
    3: "pad_token_id",
}  # fmt: skip
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value)
        elif name in _SIZES and (type(value) is int or name.endswith("token_id")):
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
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def _without_lists(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_lists(value) if isinstance(value, dict) and name.endswith("_config") else value
        for name, value in settings.items()
        if not isinstance(value, list)
    }


def _save_tiny_model(family: str, folder: Path) -> None:
    usual = AutoConfig.for_model(family)
    settings = _shrunk(usual.to_dict())
    try:
        config = type(usual).from_dict(copy.deepcopy(settings))
    except Exception:  # the class may work out its lists itself
        config = type(usual).from_dict(_without_lists(settings))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.dim() > 1:
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def _outcome(family: str, folder: Path) -> tuple[str, str]:
    make_data(folder / "chat.jsonl")
    job = [f"model.source={folder}/model", f"dataset.source={folder}/chat.jsonl", "dataset.max_seq_len=128", *SGD]
    job += ["batch_size=1", "gradient_accumulation_steps=2", "max_steps=2", "dtype=fp32", "compile=false", "device=cpu"]
    config = memtune.load_config({}, [*job, *_SAVERS.split(), f"output_dir={folder}/run"])
    try:
        _save_tiny_model(family, folder / "model")
        stock_model(folder / "model")(input_ids=torch.arange(9, 99)[None], use_cache=False).logits.sum().backward()
    except Exception as error:
        return "not shrunk", first_line(error)
    try:
        result, route = memtune.train(config), memtune.Model(config).decoder.route
    except UserError as error:
        return "refused", first_line(error)
    first, last, _ = oracle = plain_loop(config)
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
