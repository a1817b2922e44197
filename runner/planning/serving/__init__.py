"""A plan for a served load: the layouts and limits that serve the most traffic within the limits on latency."""
