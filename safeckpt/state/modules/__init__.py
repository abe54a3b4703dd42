"""Modules: unwrapping, loading, and what DDP and FSDP2 keep beside the weights."""
