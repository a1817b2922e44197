import pytest

from runner.estimate.predict import predict
from runner.resolve.spec import resolve


@pytest.fixture
def rlhf(asked):
    """A question about an RLHF iteration on H100s."""
    return lambda line: asked(f"workload=rlhf hardware=h100-80gb {line}")


@pytest.fixture
def costed(rlhf):
    """What engine=estimator predicts, with the calls by name."""

    def cost(line):
        predicted = predict(resolve(rlhf(line).request.values))
        return predicted | {"calls": {call["name"]: call for call in predicted["calls"]}}

    return cost
