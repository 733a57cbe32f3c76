"""Graph mode: capture state, the guarded recorder and `torch.compile` support."""
