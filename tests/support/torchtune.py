"""A torchtune config for the tiny model, written as torchtune's users write them."""

_CONFIG = """
output_dir: FOLDER/out
model:
  _component_: torchtune.models.llama3_2.lora_llama3_2_1b
  lora_attn_modules: [q_proj, output_proj]
  apply_lora_to_mlp: False
  lora_rank: 4
  lora_alpha: 12
tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, path: /nowhere/tokenizer.model, max_seq_len: null}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ASSETS/untied/
  checkpoint_files: {filename_format: "model-{}-of-{}.safetensors", max_filename: "00001"}
  output_dir: ${output_dir}
  model_type: LLAMA3_2
dataset:
  _component_: torchtune.datasets.chat_dataset
  source: json
  data_files: ASSETS/chat.jsonl
  conversation_column: messages
  conversation_style: openai
optimizer: {_component_: torch.optim.AdamW, lr: 1e-3, eps: 1e-5, fused: True}
lr_scheduler: {_component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup, num_warmup_steps: 1}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: "${output_dir}/logs"}
profiler: {_component_: torchtune.training.setup_torch_profiler, enabled: False, wait_steps: 2}
seed: null
epochs: 2
max_steps_per_epoch: 2
batch_size: 2
gradient_accumulation_steps: 2
compile: False
device: cpu
dtype: fp32
log_every_n_steps: 1
"""


def write_torchtune_config(path, assets):
    """Its run goes to `out`, beside the file."""
    path.write_text(_CONFIG.replace("ASSETS", str(assets)).replace("FOLDER", str(path.parent)))
    return path
