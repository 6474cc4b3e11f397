"""LoRA, QLoRA and DoRA, and adapters in the file format of the `peft` library."""
