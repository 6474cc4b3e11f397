"""Every setting, with its type, default, limits and help text. docs/config.md is generated from this file.

The keys in `auto.py` are open in a config that leaves them out. Their defaults here serve saved configs and `Config()`.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

from memtune.config.marks import KeepsMarks

SYNTHETIC = "synthetic"
DEMOS = ("demo", "demo_pairs", "demo_stock", "demo_sums", "demo_tickets")  # the packaged data
PYTHON_ROWS = "rows from Python"  # the dataset.source that a run records when it was handed its rows
# The keys of `dataset` that choose a part of one source, and so mean nothing for another.
SUBSET_KEYS = ("name", "data_dir")
PLACES = ("none", "host", "disk")
FORMS = ("auto", "messages", "alpaca", "prompt_completion", "question_answer", "text", "tokens")


# What it means to a run that has begun when a setting changes.
FREE = "free"  # the result stays the same
APPLIES = "applies"  # the result changes from there on
FIXED = "fixed"  # the saved tensors, or the saved place in the data, would lose their meaning
BY_CONTENT = "by content"  # it names or shapes an input, and the run compares the input itself
REPLACEABLE = "replaceable"  # as BY_CONTENT, for a model that a resumed run may exchange for another


# What a setting's value may name.
MODEL = "a model"  # a folder or a hub id
DATA = "data"  # a file, a folder, a glob or a hub id
TEMPLATE = "a chat template"  # a file, a hub id, or the template itself
FUNCTION = "a function"  # file.py:function or module:function
INPUT_FOLDER = "a folder to read"
OUTPUT_FOLDER = "a folder to write"


def setting(default: Any, text: str, on_resume: str | None = None, *, names: str | None = None, **limits: Any) -> Any:
    """Returns a dataclass field. `on_resume` defaults to that of its section, and otherwise to `APPLIES`.

    With `names`, its paths are made absolute and kept out of model cards, and a run knows the input by its content.

    Limits: `choices`, `least` and `most` (inclusive), `above` and `below` (exclusive).
    """
    metadata = {"help": text, "on_resume": on_resume, "names": names, **limits}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


@dataclass
class ModelConfig:
    source: str = setting("", "Hub id or folder of a Hugging Face model.", BY_CONTENT, names=MODEL)
    random_weights: bool = setting(False, "Start from random weights. A built-in config then needs no download.")
    overrides: dict[str, Any] = setting({}, "Entries that replace those of the model's config.json.")
    freeze: list[str] = setting(
        [], "Modules that neither train nor get adapters, by name (`vision_model`, `layers.0-11`) or class."
    )
    trust_remote_code: bool = setting(False, "Run the Python files that come with the model.")
    revision: str | None = setting(
        None, "A hub model's branch, tag or commit. A run records the commit that it used.", BY_CONTENT
    )
    vision: bool | None = setting(None, "Load the vision tower, and read images. null: if the data has any.")
    image_processor: dict[str, Any] = setting({}, "Settings that replace the image processor's: {max_pixels: 200704}.")


@dataclass
class LoraConfig:
    rank: int = setting(8, "Rank of each adapter.", least=1)
    alpha: float = setting(16.0, "The adapter's output is scaled by alpha / rank.", above=0)
    dropout: float = setting(0.0, "Dropout on the adapter's input.", least=0, below=1)
    targets: list[str] = setting(
        ["all-linear"], "Layers to adapt. `all-linear` is the blocks' linear layers, `experts` a mixture's experts."
    )
    use_dora: bool = setting(False, "Also train each output's magnitude (DoRA).")
    quantize_base: bool = setting(False, "Hold the blocks' frozen linear weights in NF4 (QLoRA).")
    also_train: list[str] = setting([], "Modules trained in full, such as `embed_tokens` or `norm`.")
    init_from: str | None = setting(
        None,
        "A run, or a PEFT adapter (folder or hub id), to train further with its own rank and targets.",
        BY_CONTENT,
        names=MODEL,
    )
    use_rslora: bool = setting(False, "Scale by alpha / sqrt(rank) instead (rank-stabilised LoRA).")
    quantize_experts: bool | None = setting(
        None, "Hold the frozen experts in NF4, or in MXFP4 if they are stored that way. null: as `quantize_base`."
    )
    requantize: bool | None = setting(
        None, "Quantise an NF4 model again, its 16-bit layers too. null: hold it as it is stored."
    )

    @property
    def may_quantize_experts(self) -> bool:
        return self.quantize_base if self.quantize_experts is None else self.quantize_experts


@dataclass
class DatasetConfig:
    """Checkpoints hold a digest of these fields in this order, so a new key goes last."""

    source: str = setting(
        "", "Hub id, file, folder or glob. `demo` is the packaged data, `synthetic` random tokens.", names=DATA
    )
    name: str | None = setting(None, "A hub data set's configuration, or a workbook's sheet.")
    split: str = setting("train", "The split of a data set or a folder, or a slice such as `train[:95%]`.")
    mix: list[dict[str, Any]] = setting([], "In place of `source`: [{source, weight, and keys for reading it}].")
    streaming: bool = setting(False, "Read a hub data set row by row instead of downloading it first.")
    max_rows: int | None = setting(None, "Read only this many rows of each source.", least=1)
    form: str = setting("auto", "What a row looks like.", choices=FORMS)
    columns: dict[str, str] = setting({}, "memtune's name for a column, mapped to yours: {instruction: task}.")
    encoding: str | None = setting(None, "Encoding of text files, when it is not UTF-8, UTF-16 or Windows-1252.")
    image_dir: str | None = setting(
        None, "Where images' paths start. null: the data file's folder.", names=INPUT_FOLDER
    )
    max_seq_len: int = setting(2048, "Longer conversations are truncated, longer documents split.", FIXED, least=2)
    packed: bool = setting(True, "A micro-batch is `batch_size` rows of `max_seq_len` tokens, not examples.", FIXED)
    train_on_input: bool = setting(False, "Train on every token, not only on the answers.")
    last_turn_only: bool = setting(False, "Train only on the last answer of a conversation.")
    system_prompt: str | None = setting(None, "Given to conversations that have no system turn.")
    chat_template: str | None = setting(
        None, "`chatml`, Jinja text, a Jinja file, or a model whose template to use.", names=TEMPLATE
    )
    special_tokens: list[str] = setting([], "Tokens to add to the vocabulary.")
    skip_bad_rows: bool = setting(False, "Skip and count rows that cannot be read, instead of stopping.")
    transform: str | None = setting(
        None, "`file.py:function` or `module:function`: from a row to a row, or to None.", names=FUNCTION
    )
    template: dict[str, str] | None = setting(
        None, 'New columns built from existing ones: {question: "{subject}: {body}"}.'
    )
    chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the chat template: {enable_thinking: false}.")
    data_dir: str | None = setting(None, "The folder of a hub data set to read, if not all of it.")
    date: str | None = setting(
        None, "The date that a chat template writes, as 2025-01-31. null: the run's first day.", FIXED
    )


@dataclass
class ValidationConfig:
    share: float | None = setting(None, "Share of the rows to hold out.", FIXED, above=0, below=1)
    source: str | None = setting(
        None, "A second source to validate on, read with the `dataset` options.", BY_CONTENT, names=DATA
    )
    split: str | None = setting(None, "The split to validate on, of `source` or else of `dataset.source`.", BY_CONTENT)
    every_n_steps: int | None = setting(None, "null: at the end of each epoch. Always at the last step.", least=1)
    keep_best: bool = setting(False, "Keep the best checkpoint, and export it.")
    patience: int | None = setting(None, "Stop after this many validations without a new best.", least=1)
    metrics: list[str] = setting(
        [],
        "Scores for the model's answers: exact_match, contains, number, math, json, tool_calls, or `file.py:function`.",
        names=FUNCTION,
    )
    samples: int = setting(0, "How many of the model's answers to show and keep at each validation.", FREE, least=0)
    at_start: bool = setting(False, "Also validate before the first step, as step 0.", FREE)
    best_by: str | None = setting(None, "`loss`, or the name of another figure. null: the first metric, if any.")
    max_new_tokens: int | None = setting(
        None, "The most tokens in an answer. null: grpo.max_new_tokens, or else by the references.", least=1
    )
    best_margin: float = setting(
        0.0, "A later step whose loss is within this of the lowest counts as the best.", least=0
    )


@dataclass
class ScheduleConfig:
    name: str = setting(
        "cosine",
        "Shape after the warm-up, or `file.py:function`.",
        names=FUNCTION,
        choices=("cosine", "linear", "constant", "wsd"),
    )
    warmup_steps: int = setting(0, "Steps over which the learning rate rises from zero.", least=0)
    warmup_ratio: float | None = setting(None, "In place of `warmup_steps`: a share of all steps.", least=0, below=1)
    min_lr_ratio: float = setting(0.0, "The share of the full learning rate that the decay ends at.", least=0, below=1)
    decay_ratio: float = setting(0.2, "For `wsd`: the share of all steps that decay, at the end.", above=0, most=1)


@dataclass
class LossConfig:
    chunk_tokens: Any = setting("auto", "Tokens whose logits exist at once: a number, `auto`, or null for all.")


@dataclass
class PreferenceConfig:
    loss: str = setting("dpo", "The preference loss.", choices=("dpo", "ipo", "orpo", "simpo", "kto"))
    beta: float = setting(
        0.1, "Scales the rewards. For ORPO it weights the odds ratio. For SimPO, try about 2.", above=0
    )
    label_smoothing: float = setting(
        0.0, "For DPO and SimPO: the share of pairs taken to be mislabelled.", least=0, below=0.5
    )
    gamma: float = setting(0.5, "SimPO's target margin.", least=0)
    sft_weight: float | None = setting(
        None, "The weight of the chosen answer's cross-entropy. null: 1 for ORPO, and else 0.", least=0
    )
    desirable_weight: float = setting(1.0, "KTO's weight for a good answer.", least=0)
    undesirable_weight: float = setting(1.0, "KTO's weight for a bad answer.", least=0)
    reference: str | None = setting(
        None,
        "Hub id or folder of the reference model. null: the one that training starts from.",
        BY_CONTENT,
        names=MODEL,
    )


@dataclass
class DistillationConfig:
    teacher: str = setting("", "Hub id or folder of a model with the same tokenizer.", REPLACEABLE, names=MODEL)
    ratio: float = setting(0.5, "The loss is (1 - ratio) x cross-entropy + ratio x divergence.", above=0, most=1)
    divergence: str = setting("forward_kl", "`jsd` is Jensen-Shannon.", choices=("forward_kl", "reverse_kl", "jsd"))
    temperature: float = setting(1.0, "Divides both models' logits in the divergence.", above=0)
    quantize_teacher: bool = setting(False, "Hold the teacher's blocks in NF4.")
    offload_teacher: str | None = setting(
        None, "Where a teacher's block is kept when it is not running.", FREE, choices=PLACES
    )
    teacher_overrides: dict[str, Any] = setting({}, "Entries that replace those of the teacher's config.json.")
    on_policy: bool = setting(
        False, "The student writes the answers. `ratio` and `divergence` then default to 1 and `reverse_kl`.", FIXED
    )
    max_new_tokens: int = setting(256, "With `on_policy`: the most tokens in an answer.", least=1)


@dataclass
class ClassificationConfig:
    task: str = setting(
        "single_label", "`reward` learns a score from pairs.", choices=("single_label", "regression", "reward")
    )
    labels: list[str] = setting([], "The labels' names, in the order of the head's rows. Default: those in the data.")


@dataclass
class GrpoConfig:
    rewards: list[str] = setting(
        ["exact_match"],
        "Metrics as for `eval`: built-in names, or `file.py:function`. Default with `environment` or `reward_model`: none.",
        names=FUNCTION,
    )
    reward_model: str | None = setting(
        None, "Hub id or folder of a reward model, whose score is added to the rewards.", REPLACEABLE, names=MODEL
    )
    tools: list[str] = setting([], "Functions that the model may call, each as `file.py:function`.", names=FUNCTION)
    environment: str | None = setting(
        None, "A class, as `file.py:Class`. Each episode has an instance, whose methods are tools.", names=FUNCTION
    )
    max_turns: int = setting(
        8, "With tools or an environment: the most turns that the model has in an episode.", least=1
    )
    mask_cut_off: bool | None = setting(True, "Leave answers and episodes that were cut off out of the loss.")
    generations: int = setting(8, "Answers to each prompt.", least=2)
    max_new_tokens: int = setting(256, "The most tokens in an answer, or in one turn of an episode.", least=1)
    temperature: float = setting(1.0, "For sampling, and for the log-probabilities that are trained.", above=0)
    beta: float = setting(
        0.0, "Weight of the KL term, which keeps the model near the one that it starts from.", least=0
    )
    reward_weights: list[float] = setting([], "One for each reward. Default: 1.")
    top_p: float = setting(1.0, "Sample from the likeliest tokens whose probabilities add up to this.", above=0, most=1)
    top_k: int | None = setting(None, "Sample from this many of the likeliest tokens.", least=1)
    loss: str = setting("dapo", "How the loss is normalised: see methods.md.", choices=("dapo", "grpo", "dr_grpo"))
    scale_rewards: bool = setting(True, "Divide advantages by their group's standard deviation.")
    iterations: int = setting(1, "Optimizer steps on each step's answers.", FIXED, least=1)
    epsilon: float = setting(0.2, "A token's probability ratio is clipped at 1 - epsilon, and 1 + epsilon.", above=0)
    epsilon_high: float | None = setting(None, "Replaces `epsilon` in the upper limit. DAPO has 0.28.", above=0)
    answers_at_once: int = setting(64, "The most answers that are written in one batch.", FREE, least=1)
    samples: int = setting(2, "How many of each step's answers to keep in rollout_samples.jsonl.", FREE, least=0)
    timeout: float = setting(60.0, "Seconds for one call of a tool, or of an `async` reward.", FREE, above=0)
    retries: int = setting(2, "How often a reward that timed out or lost its connection is tried again.", FREE, least=0)
    concurrency: int = setting(64, "The most calls of `async` rewards and tools that run at once.", FREE, least=1)
    threads: int = setting(1, "Plain rewards and tools run in this many threads. 1: in the main thread.", FREE, least=1)


@dataclass(kw_only=True)
class Config(KeepsMarks):
    model: ModelConfig = setting(ModelConfig(), "The model to start from.", FIXED)
    lora: LoraConfig | None = setting(None, "null: a full fine-tune.", FIXED)
    dataset: DatasetConfig = setting(DatasetConfig(), "What to train on.", BY_CONTENT)
    validation: ValidationConfig | None = setting(None, "null: no validation.")
    preference: PreferenceConfig | None = setting(None, "For the `dpo` recipe.")
    distillation: DistillationConfig | None = setting(None, "For the `knowledge_distillation` recipe.")
    classification: ClassificationConfig | None = setting(None, "For the `classification` recipe.", FIXED)
    grpo: GrpoConfig | None = setting(None, "For the `grpo` recipe.")
    optimizer: dict[str, Any] = setting(
        {"_component_": "memtune.optim.AdamW", "lr": 1e-5},
        "`_component_` names any optimizer class, or `file.py:Class`; the other keys are its arguments.",
    )
    full_precision_params: list[str] = setting([], "Name patterns whose optimizer state stays 32-bit.", FIXED)
    min_size_for_low_bit: int = setting(4096, "Smaller tensors keep 32-bit state.", FIXED, least=0)
    stochastic_rounding: bool = setting(
        True, "Round updates into bf16 weights at random, so small ones survive.", FIXED
    )
    param_groups: list[dict[str, Any]] = setting(
        [], "Arguments, or a `_component_`, for some parameters: [{match: norm, lr: 1e-6}]."
    )
    lr_scheduler: ScheduleConfig | None = setting(
        None, "null: a constant rate, which is the default if `optimizer.lr` is set."
    )
    loss: LossConfig = setting(LossConfig(), "The cross-entropy.", FREE)
    examples_per_step: Any = setting(
        None, "Examples in an optimizer step, over all devices. null: as many as the next two keys give."
    )
    batch_size: int = setting(2, "Rows (or examples) in a micro-batch, on each device.", FREE, least=1)
    gradient_accumulation_steps: int = setting(1, "Micro-batches in an optimizer step, on each device.", FREE, least=1)
    epochs: float = setting(1, "Passes over the data. It may be a fraction.", above=0)
    max_steps: int | None = setting(None, "Train for exactly this many steps, whatever `epochs` says.", least=1)
    max_steps_per_epoch: int | None = setting(None, "End each epoch after at most this many steps.", FIXED, least=1)
    clip_grad_norm: float | None = setting(None, "Limit on the norm of the whole gradient.", above=0)
    shuffle: bool = setting(True, "Draw a new order each epoch.", FIXED)
    seed: int = setting(0, "Seeds data order, new weights, dropout and rounding.", FIXED, least=0)
    device: str = setting("auto", "`auto` is cuda if present, else cpu.", FREE)
    dtype: str = setting("auto", "Type of the weights. `auto` is bf16.", FIXED, choices=("auto", "bf16", "fp32"))
    matmul_dtype: str = setting(
        "auto", "`fp8` or `int8`: the blocks' matmuls round their operands to that.", choices=("auto", "fp8", "int8")
    )
    quantize_aware: str | None = setting(
        None, "`int4` or `q4_0`: train through the rounding of that export.", FIXED, choices=("int4", "q4_0")
    )
    compile: bool = setting(True, "Compile the block, the loss and memtune's optimizers.", FREE)
    share_prefixes: bool = setting(True, "Tokens that start several examples of a step are computed once.", FREE)
    enable_activation_checkpointing: bool | None = setting(None, "Keep only each block's input, and recompute.", FREE)
    checkpoint_blocks: int | None = setting(None, "How many blocks recompute. null: all.", FREE, least=0)
    keep_attention: bool | None = setting(None, "A block that recomputes also keeps its attention's output.", FREE)
    enable_activation_offloading: bool | None = setting(None, "Keep the blocks' inputs in host memory.", FREE)
    mlp_tile_tokens: int | None = setting(None, "Run the MLP on this many tokens at a time.", FREE, least=2)
    optimizer_in_bwd: bool | None = setting(None, "Update each block as soon as its gradient is complete.", FREE)
    offload_optimizer: str | None = setting(None, "Where optimizer state is kept.", FREE, choices=PLACES)
    offload_weights: str | None = setting(None, "Where a block is kept when it is not running.", FREE, choices=PLACES)
    offload_tables: bool | None = setting(None, "Look frozen embeddings up on the host, in the model's files.", FREE)
    resident_blocks: int | None = setting(
        None, "With `offload_weights`: blocks that stay on the device.", FREE, least=0
    )
    optimizer_step_on: str = setting("device", "Which processor runs the optimizer.", FREE, choices=("device", "host"))
    offload_dir: str | None = setting(None, "Folder for disk offload. null: `output_dir`.", FREE, names=OUTPUT_FOLDER)
    data_parallel: str = setting(
        "auto",
        "On several devices: copy the model to each, shard it, or shard in a node and copy across nodes.",
        FREE,
        choices=("auto", "replicate", "shard", "hybrid"),
    )
    fsdp_cpu_offload: bool = setting(False, "Keep the shards in host memory, and run the optimizer on the CPU.", FREE)
    fsdp_reshard_after_forward: bool = setting(True, "false: blocks stay gathered between the two passes.", FREE)
    memory_budget: str | None = setting(
        "auto", "Choose the unset savers to fit this, such as `24GiB`. `auto`: the free memory. null: add none.", FREE
    )
    check_memory: bool = setting(True, "Refuse a run that is predicted not to fit.", FREE)
    save_every_minutes: float | None = setting(
        15.0, "Keep one checkpoint by the clock. The interval grows if saving is slow. null: never.", FREE, above=0
    )
    save_every_n_steps: int | None = setting(
        None, "Save a checkpoint every N steps. null: no regular saves.", FREE, least=1
    )
    keep_last_n_checkpoints: int = setting(2, "Older checkpoints are removed.", FREE, least=1)
    resume_from_checkpoint: Any = setting(
        "auto", "`auto` goes on with an unfinished run if nothing has changed. true also accepts changes.", FREE
    )
    resume_with_changed_data: bool = setting(
        False, "Resume from the same place in the data, though its tokens differ.", FREE
    )
    export: bool | None = setting(
        None, "Write `model/` or `adapter/` at the end. null: unless weights are random.", FREE
    )
    log_to: list[str] = setting(
        [], "Services that also receive the figures in metrics.jsonl.", FREE, choices=("tensorboard", "wandb", "mlflow")
    )
    profile_step: int | None = setting(None, "Write a torch.profiler trace of this step.", FREE, least=1)
    output_dir: str = setting("", "Default: runs/ and the config's name.", FREE, names=OUTPUT_FOLDER)
    overwrite: bool = setting(False, "Replace the run that is in `output_dir`.", FREE)
    recipe: dict[str, Any] = setting({}, "Any keys, for a recipe of your own to read: `config.recipe['beta']`.")
