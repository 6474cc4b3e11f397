# Llama 3.1 8B, a reward model with QLoRA. Needs one 12 GB card, 8 GB host memory.
extends: llama3_8B_qlora
classification: {task: reward}
dataset: {source: trl-lib/ultrafeedback_binarized, packed: false}
optimizer: {lr: 1e-4}
batch_size: 1
gradient_accumulation_steps: 16
