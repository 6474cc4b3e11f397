"""Results for other tools: folders for `transformers` and `peft`, and opening whatever a run has left."""
