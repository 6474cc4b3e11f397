"""Hugging Face's files: downloads, config.json and safetensors."""
