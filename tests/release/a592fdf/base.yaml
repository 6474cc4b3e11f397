dataset: {source: chat.jsonl, max_seq_len: 128}
optimizer: {lr: 1e-2, eps: 1e-5}
dtype: fp32
device: cpu
compile: false
