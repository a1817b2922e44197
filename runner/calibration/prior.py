"""The names under which `tuning` takes the prior."""

from runner.estimate.prior import Prior, nudged

__all__ = ["Prior", "nudged"]
