"""Families whose images become tokens: Qwen's, Gemma 3 and 4, and SmolVLM."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from memtune import Data, Engine, Model, UserError, load_config
from memtune.generation.answers import Stops
from memtune.generation.generate import Request
from memtune.generation.sampling import Sampling
from tests.models.test_bridge import SAVERS, assert_model_matches, reloaded
from tests.support import on_ranks as checks
from tests.support import vision
from tests.support.families import ON_EXPERTS, make_family
from tests.support.libraries import Optional
from tests.support.processes import on_ranks
from tests.support.tiny import CHATML, exchange, write_rows
from tests.support.training import LORA, SGD, assert_matches, exported, plain_loop

Image = Optional("PIL.Image")

SEEING = ["qwen3_5", "qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4", "gemma4_two_way", "idefics3"]
JOB = [
    *SGD,
    "optimizer.lr=0.01",
    "shuffle=false",
    "gradient_accumulation_steps=2",
    "max_steps=3",
    "dataset.max_seq_len=200",
]


@pytest.fixture
def data(tmp_path):
    return f"dataset.source={vision.make_image_data(tmp_path / 'images.jsonl')}"


def first_batch(bench, *overrides):
    return next(iter(Data(bench.config(*overrides)))).batches[0]


def two_images(tmp_path):
    """A conversation with an image in each of its two questions."""
    paths = [tmp_path / vision.make_image(tmp_path / f"{number}.png", number) for number in (0, 1)]
    asked = [{"type": "image"}, {"type": "text", "text": "sky"}]
    messages = [*exchange(asked, "blue"), *exchange(asked[::-1], "tea two")]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "images": [path.name for path in paths]}])
    return f"dataset.source={rows}", messages, [Image.open(path) for path in paths]


@pytest.mark.parametrize("name", SEEING)
def test_tokens_and_inputs_are_those_of_the_models_whole_processor(bench, tmp_path, name):
    (model, processor), (rows, messages, images) = vision.make_seeing_model(tmp_path, name), two_images(tmp_path)
    text = processor.apply_chat_template(messages, tokenize=False)
    wanted = processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
    batch = first_batch(bench, model, rows, "dataset.max_seq_len=200")
    assert batch.input_ids.tolist() == wanted.pop("input_ids")[0].tolist()
    torch.testing.assert_close(batch.images[0], {key: wanted[key] for key in wanted.keys() - {"attention_mask"}})
    assert processor.tokenizer.decode(batch.targets) == "blue<|im_end|>tea two<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("whole_text", ["false", "true"])
def test_an_image_is_never_cut_in_two(bench, tmp_path, name, whole_text):
    job = vision.make_seeing_model(tmp_path, name)[0], two_images(tmp_path)[0], f"dataset.train_on_input={whole_text}"
    is_feature = first_batch(bench, *job, "dataset.max_seq_len=200").input_ids == 301
    config = bench.train(*job, f"dataset.max_seq_len={int(is_feature.nonzero()[-1])}", "max_steps=1")
    batch = next(iter(Data(config))).batches[0]
    assert 0 < (batch.input_ids == 301).sum() < is_feature.sum() - 1 and 301 not in batch.targets


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.breadth(keep="qwen3_vl")
def test_a_full_fine_tune_with_images_matches_the_plain_loop(bench, tmp_path, data, name, device, notices):
    job = [vision.make_seeing_model(tmp_path, name)[0], data, *JOB, f"device={device}"]
    oracle = plain_loop(bench.config(*job))
    # A key's bias moves all of a query's scores alike, so its gradient is only noise.
    oracle.last = {key: tensor for key, tensor in oracle.last.items() if not key.endswith("k_proj.bias")}
    for savers in ([], SAVERS):
        config = bench.train(*job, *savers)
        ours = dict(reloaded(Path(config.output_dir) / "model").named_parameters())
        assert_matches(config, oracle, ours={key: ours[key].detach() for key in oracle.last})
    assert not [notice for notice in notices if "transformers' code" in notice]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [*((name, []) for name in SEEING), ("qwen3_5_moe", [ON_EXPERTS])])
@pytest.mark.breadth(keep="gemma3")
def test_adapters_match_peft_and_the_export_answers_as_stock_transformers_does(
    bench, tmp_path, data, command, name, more, monkeypatch
):
    model, processor = vision.make_seeing_model(tmp_path, name)
    config = bench.train(model, data, *JOB, *LORA, *more, *SAVERS)
    assert_matches(load_config(Path(config.output_dir) / "config.yaml"))
    assert command("export", config.output_dir, "--to", tmp_path / "merged")[0] == 0
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "sky"}]}]
    text = processor.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    inputs = processor(
        images=[[Image.open(tmp_path / "0-0.png")]], text=[text], add_special_tokens=False, return_tensors="pt"
    )
    answer = reloaded(tmp_path / "merged").generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
    # A folder outside its run would answer in bf16, whose rounding changes a random model's choices.
    monkeypatch.setattr("memtune.loading.building.weight_dtype", lambda _: torch.float32)
    for result in (config.output_dir, tmp_path / "merged"):
        status, out, error = command("generate", result, "sky", "--image", tmp_path / "0-0.png", "--max-new-tokens=4")
        assert (status, out.strip("\ufffd\n")) == (0, processor.tokenizer.decode(answer).strip("\ufffd\n")), error
    losses = [
        json.loads(
            command("eval", result, data, "dataset.max_seq_len=200", "dtype=fp32", "compile=false", "--json")[1]
        )["loss"]
        for result in (config.output_dir, tmp_path / "merged")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.slow
def test_images_on_two_ranks_match_the_plain_loop(bench, tmp_path, data):
    on_ranks(
        2,
        checks.train_each,
        bench.from_the_start(),
        [[vision.make_seeing_model(tmp_path, "qwen3_vl")[0], data, *JOB, "optimizer_in_bwd=true"]],
    )
    assert_model_matches(load_config(bench.folder / "run-1/config.yaml", ["batch_size=2"]))


@pytest.mark.slow
def test_a_run_with_images_records_that_and_resumes_exactly(bench, tmp_path, data):
    job = [vision.make_seeing_model(tmp_path, "qwen3_5")[0], data, *JOB, "save_every_n_steps=2"]
    unbroken, first = bench.train(*job), bench.train(*job, "max_steps=2")
    assert load_config(Path(first.output_dir) / "config.yaml").model.vision
    resumed = bench.train(*job, "resume_from_checkpoint=true", f"output_dir={first.output_dir}")
    torch.testing.assert_close(exported(resumed), exported(unbroken), atol=0, rtol=0)


def test_without_images_the_text_tower_runs_natively_and_needs_no_processor(bench, tmp_path, data, notices, command):
    model, _ = vision.make_seeing_model(tmp_path, "qwen3_vl")
    (tmp_path / "qwen3_vl/preprocessor_config.json").unlink()
    for job in ([], [data, "model.vision=false"]):
        config = bench.train(model, *job, "max_steps=1", "save_every_n_steps=1")
    assert not [notice for notice in notices if "transformers' code" in notice]
    with pytest.raises(UserError, match="Cannot load the image processor"):
        bench.train(model, data)
    assert command("generate", config.output_dir, "sky", "--image", tmp_path / "0-0.png")[0] == 2


def test_settings_of_the_image_processor_take_effect_and_are_exported(bench, tmp_path, data):
    job, smaller = (
        [vision.make_seeing_model(tmp_path, "qwen3_vl")[0], data, "shuffle=false"],
        "model.image_processor.max_pixels=256",
    )
    assert [int((first_batch(bench, *job, *more).input_ids == 301).sum()) for more in ([], [smaller])] == [16, 4]
    config = bench.train(*job, smaller, "max_steps=1")
    stock = AutoImageProcessor.from_pretrained(Path(config.output_dir) / "model")
    assert stock([Image.open(tmp_path / "0-0.png")])["image_grid_thw"].tolist() == [[1, 4, 4]]
    with pytest.raises(UserError, match=r"max_pixel is not a setting.*max_pixels"):
        first_batch(bench, *job, "model.image_processor.max_pixel=256")


@pytest.mark.parametrize(
    ("family", "key", "own", "other"),
    [
        ("idefics3", "max_image_size", "{longest_edge: 32}", "{longest_edge: 16}"),
        ("gemma3", "size", "{height: 32, width: 32}", "{height: 16, width: 16}"),
        ("qwen3_vl", "patch_size", 4, 2),
    ],
)
def test_a_setting_that_the_vision_tower_was_built_for_cannot_change(bench, tmp_path, data, family, key, own, other):
    job = [vision.make_seeing_model(tmp_path, family)[0], data]
    assert first_batch(bench, *job, f"model.image_processor.{key}={own}").tokens
    with pytest.raises(UserError, match=f"vision encoder needs model.image_processor.{key} to be"):
        first_batch(bench, *job, f"model.image_processor.{key}={other}")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": exchange([{"type": "video", "video": "a.mp4"}], "blue")},
        {"messages": exchange([{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "blue")},
        {"messages": exchange("<video>sky", "blue"), "videos": ["a.mp4"]},
    ],
)
def test_video_and_audio_are_refused_by_name(bench, tmp_path, row):
    model, _ = vision.make_seeing_model(tmp_path, "qwen3_5")
    with pytest.raises(UserError, match=r"line 1.*neither video nor audio"):
        first_batch(bench, model, f"dataset.source={write_rows(tmp_path / 'rows.jsonl', [row])}")


def test_a_changed_image_is_tokenised_again_and_one_that_the_processor_refuses_is_a_bad_row(bench, tmp_path, data):
    job = [vision.make_seeing_model(tmp_path, "qwen3_vl")[0], data, "shuffle=false"]
    assert (first_batch(bench, *job).input_ids == 301).sum() == 16
    Image.new("RGB", (16, 16)).save(tmp_path / "0-0.png")
    assert (first_batch(bench, *job).input_ids == 301).sum() == 4
    Image.new("RGB", (1, 300)).save(tmp_path / "0-0.png")
    with pytest.raises(UserError, match=r"line 1.*refuses its images.*aspect ratio"):
        first_batch(bench, *job)


def score(command, result, rows):
    return json.loads(command("eval", result, f"dataset.source={rows}", "--json")[1])["loss"]


@pytest.mark.parametrize("mode", [[], LORA], ids=["full", "lora"])
def test_a_run_that_ignored_images_is_scored_without_them_and_can_still_be_shown_one(bench, tmp_path, command, mode):
    image, turns = tmp_path / vision.make_image(tmp_path / "a.png", 0), {"messages": exchange("sky", "blue")}
    rows = write_rows(tmp_path / "rows.jsonl", [turns | {"image": "a.png"}])
    job = [vision.make_seeing_model(tmp_path, "gemma4")[0], f"dataset.source={rows}", "dataset.max_seq_len=200"]
    run = bench.train(*job, *mode, "model.vision=false", "max_steps=1").output_dir
    assert score(command, run, rows) == score(command, run, write_rows(tmp_path / "text.jsonl", [turns]))
    assert command("generate", run, "sky", "--image", image, "--max-new-tokens", "2")[0] == 0


@pytest.mark.parametrize(("release", "family"), [("first", "gemma3"), ("second", "gemma4")])
def test_a_run_of_a_release_goes_on_ignoring_images(bench, tmp_path, monkeypatch, command, release, family):
    vision.make_image(tmp_path / "a.png", 0)
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": exchange("sky", "blue"), "image": "a.png"}])
    job = [vision.make_seeing_model(tmp_path, family)[0], f"dataset.source={rows}", *LORA, "save_every_n_steps=1"]
    unbroken = bench.train(*job, "model.vision=false", "max_steps=2")
    with monkeypatch.context() as as_released:
        as_released.setattr("memtune.data.prepared.open_processor", lambda model: None)
        as_released.setattr("memtune.run.preparing.input_digests", lambda *_: None)
        if release == "first":
            as_released.setattr(Data, "origins", None)
        first = bench.train(*job, "max_steps=1")
        wanted = score(command, first.output_dir, rows)
    run = Path(first.output_dir)
    assert score(command, run / "checkpoints/step-1", rows) == wanted
    record = (run / "run.json").read_text()
    kept = ["format_version", "finished_step", *(["trained_on_chat"] if release == "second" else [])]
    (run / "run.json").write_text(json.dumps({key: json.loads(record)[key] for key in kept}))
    assert score(command, run, rows) == wanted
    (run / "run.json").write_text(record)
    resumed = bench.train(*job, "max_steps=2", "resume_from_checkpoint=true", f"output_dir={first.output_dir}")
    torch.testing.assert_close(exported(resumed), exported(unbroken), atol=0, rtol=0)


def test_a_template_that_only_the_processor_has_is_used_for_text(bench, tmp_path):
    model, folder = make_family(tmp_path, "mistral3"), tmp_path / "mistral3"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    (folder / "chat_template.jinja").unlink()
    assert Data(bench.config(model)).tokenizer.chat_template == CHATML


def test_vision_is_refused_for_a_model_that_cannot_see(bench):
    with pytest.raises(UserError, match="cannot show images to a model of the type llama"):
        Model(bench.config("model.vision=true"))


OLDER_PATHS = {
    "gemma3": {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model."},
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
}


@pytest.mark.parametrize("name", OLDER_PATHS)
@pytest.mark.parametrize("targets", [r".*language_model.*q_proj", r".*\.(q_proj|qkv)"], ids=["text", "both towers"])
def test_an_adapter_with_the_older_paths_of_a_vision_model_is_merged(command, tmp_path, name, targets):
    peft, (model, _) = pytest.importorskip("peft"), vision.make_seeing_model(tmp_path, name)
    adapted = peft.get_peft_model(
        reloaded(model.partition("=")[2]), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    for new, old in OLDER_PATHS[name].items():
        tensors = {
            key.replace(f"base_model.model.{new}", f"base_model.model.{old}"): value for key, value in tensors.items()
        }
    assert not any(".model.model.language_model" in key for key in tensors)
    save_file(tensors, file)
    status, _, error = command("export", tmp_path / "adapter", "--to", tmp_path / "merged", "--dtype", "fp32")
    assert status == 0, error
    torch.testing.assert_close(reloaded(tmp_path / "merged").state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
@pytest.mark.parametrize("room", [None, 1])
@pytest.mark.breadth(keep="qwen3_vl")
def test_prompts_with_the_same_tokens_share_only_the_same_images(bench, tmp_path, monkeypatch, name, room):
    model, processor = vision.make_seeing_model(tmp_path, name)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "sky"}]}]
    text = processor.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    stock, prompts, images, expected = reloaded(tmp_path / name), [], [], []
    for seed in (0, 3, 1):  # the first two have one size
        picture = Image.open(tmp_path / vision.make_image(tmp_path / f"{seed}.png", seed))
        inputs = processor(images=[[picture]], text=[text], add_special_tokens=False, return_tensors="pt")
        expected += stock.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)[:, -6:].tolist() * 2
        prompts += [inputs.pop("input_ids")[0]] * 2
        images += [{key: inputs[key] for key in inputs.keys() - {"attention_mask"}}.copy] * 2
    config = bench.config(model, "model.vision=true")
    with contextlib.closing(Engine(Model(config), config)) as engine:
        if room:  # so that answers wait, and are put in the cache again
            monkeypatch.setattr(engine.loaded, "room", lambda: room)
        assert engine.answer(Request(prompts, Sampling(6), Stops([]), images)) == expected
        assert engine.model.decoder.route == "native"
