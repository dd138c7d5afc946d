"""Text generation: a scheduler over a paged KV cache, and an executor that runs its steps."""
