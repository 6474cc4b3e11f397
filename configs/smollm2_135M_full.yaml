# SmolLM2 135M, in full. Needs one 4 GB card, 8 GB host memory.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  source: demo
  max_seq_len: 512
optimizer:
  _component_: memtune.optim.AdamW
  lr: 1e-4
lr_scheduler: {name: cosine, warmup_steps: 2}
batch_size: 1
epochs: 2
