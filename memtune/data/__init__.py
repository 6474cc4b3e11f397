"""From users' files to packed micro-batches: rows, their forms, tokens, the cache, packing and the order of steps."""
