# SmolLM2 135M, LoRA, taught by 360M. Needs one 4 GB card, 8 GB host memory.
extends: smollm2_135M_lora
distillation: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, ratio: 0.9}
dataset: {max_seq_len: 256}
validation: {share: 0.25, every_n_steps: 4, at_start: true}
