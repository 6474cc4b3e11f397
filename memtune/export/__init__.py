"""Results for other tools: folders for `transformers` and `peft`, and GGUF files."""
