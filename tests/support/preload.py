"""What the server of `processes.py` imports, so that no process that is forked from it has to."""

import contextlib
import gc
import importlib

for module in (
    "memtune.run.run",
    "memtune.engine.sharding",
    "memtune.models.bridge.model",
    "tests.support.training",
    "tests.support.vision",
    "torch._inductor.compile_fx",
    "transformers.models.llama.modeling_llama",
    "bitsandbytes",
    "peft",
    "torchao.optim",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
gc.freeze()  # or each process would copy all these objects' pages at its first collection
