# SmolLM2 135M, in full, with the savers that also work on a CPU. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_full
optimizer:
  _component_: memtune.optim.AdamW8bit
optimizer_in_bwd: true
enable_activation_checkpointing: true
