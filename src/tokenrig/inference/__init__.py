"""What a worker does around its model: scheduling, the KV cache, sampling and grammars."""
