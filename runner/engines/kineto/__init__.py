"""Traces of torch.profiler, which its library Kineto writes: taking one, and reading where a step's time went."""
