"""The cost of one RLHF iteration: its calls, each from the cost model, and what it takes to put them together."""
