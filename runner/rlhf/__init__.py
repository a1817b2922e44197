"""RLHF, on top of the estimator and the planner: its graph of calls, its cost, and the search for a placement."""
