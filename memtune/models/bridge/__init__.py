"""Any other `transformers` causal language model, seen as stages."""
