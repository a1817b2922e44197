"""A served load, simulated step by step: continuous batching, on the cost model's step times."""
