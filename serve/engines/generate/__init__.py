"""Text generation: a scheduler over a paged KV cache, a decoder and a sampler."""
