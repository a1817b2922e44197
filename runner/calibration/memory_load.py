"""The name under which `tuning` takes a layout's memory load."""

from runner.estimate.memory_load import memory_load

__all__ = ["memory_load"]
