"""Where a model comes from: its folder or hub id, its configs and its tensors."""
