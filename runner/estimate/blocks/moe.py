"""A mixture of experts, whose tokens travel by all-to-all (Lepikhin et al. 2020)."""

from collections.abc import Mapping
from typing import ClassVar

from runner.core.blocks.moe import MoeBlock
from runner.estimate.block import NO_COLLECTIVES, Exposed, Passes, RankWork, Redone, Tensors
from runner.estimate.blocks.mlp import MlpCost
from runner.estimate.collectives import Network
from runner.estimate.kernels import Pass
from runner.estimate.operators import Linear, LocalBatch, Operator, Pointwise
from runner.estimate.values import Values, added, any_, log, maximum, minimum, where

TRAINING_ROUTING_KERNELS = 20.0
"""Scores, top-k, the balancing loss, counts, sorts and copies."""
SERVING_ROUTING_KERNELS = 5.0
BIAS_BYTES = 28, 40
"""Moved for each output, forward and backward: a product with fp32 weights, a sum, a concatenation and a cast."""


def _sharers(shard: LocalBatch) -> Values:
    """A server's data-parallel replicas that share one copy of the experts."""
    return shard.ep * shard.expert_tp / shard.tp


def _expected_largest(count: Values) -> Values:
    """Of so many standard normal draws: Blom's position, in Tukey's approximation of the quantile."""
    share = (count - 0.375) / (count + 0.25)
    return 4.91 * (share**0.14 - (1 - share) ** 0.14)


class MoeCost(MlpCost[MoeBlock]):
    ends_in_gemm = static_shapes = False
    own_norm = True
    input_readers = ("router", "shared_up")
    modules: ClassVar[Mapping[str, Redone]] = {
        "moe": Redone(collectives=True, all_reduces=True),
        "moe_act": Redone(("expert_activation",)),
        "shared_experts": Redone(("shared_up", "shared_activation", "shared_down"), all_reduces=True),
    }

    def _routed_rows(self, work: RankWork) -> Values:
        """Copies of tokens that reach the experts of the busiest rank."""
        return work.shard.tokens * self.block.top_k * work.shard.expert_tp / work.shard.tp * work.expert_load

    def _served_tokens(self, work: RankWork) -> Values:
        """Of all the replicas that share the experts."""
        return maximum(work.shard.tokens * _sharers(work.shard) * minimum(work.expert_load, 1.0), 1.0)

    def _foreign_rows(self, work: RankWork) -> Values:
        """A server's buffers have a place for each choice of each token, unless DeepEP brings a rank only its own."""
        if not work.serving:
            return 0.0
        places = self._served_tokens(work) * self.block.top_k * (work.framework.dispatcher != "deepep")
        return places * (1 - 1 / work.shard.ep)

    def _read_experts(self, work: RankWork) -> Values:
        """On the busiest rank, those that any token chose. Their popularity has a gamma distribution."""
        block, shard, skew = self.block, work.shard, maximum(work.routing_skew, 1e-6)
        tokens, local = self._served_tokens(work), block.experts / shard.ep
        passed_over = maximum(1 - block.top_k / maximum(block.experts, 1.0), 1e-9)
        unchosen = passed_over * (1 - (tokens - 1) * log(passed_over) * skew) ** (-1 / skew)
        deviation = (local * unchosen * (1 - unchosen)) ** 0.5
        return minimum(local * (1 - unchosen) + _expected_largest(shard.ep) * deviation, local)

    def operators(self, work: RankWork) -> list[Operator]:
        block, shard = self.block, work.shard
        rows, local_experts = maximum(self._routed_rows(work), 1e-3), block.experts / shard.ep
        if work.serving:
            busy = maximum(self._read_experts(work), 1e-3)
            rows = maximum(rows, busy)
        else:  # an expert that no token chose is not read
            unchosen = (1 - 1 / maximum(local_experts, 1.0)) ** rows
            busy = maximum(local_experts * (1 - unchosen), minimum(rows, 1.0))
        # Tokens are copied out by rank and sorted by expert, and both are undone. DeepEP's own kernels do the first.
        by_rank = _sharers(shard) > 1 if work.serving else shard.ep > 1
        copies = where(by_rank, where(work.framework.dispatcher == "deepep", 2, 6), 2)
        copies = copies + 2 * (1 - work.framework.fused_permutation)  # a scatter_add also reads its sum
        moved_bytes = (rows * copies + 2 * shard.residual_tokens) * (block.hidden * work.device.value_bytes)
        routing_kernels = SERVING_ROUTING_KERNELS if work.serving else TRAINING_ROUTING_KERNELS
        operators: list[Operator] = [
            Linear("router", shard.residual_tokens, block.hidden, block.experts, quantised=False),
            Pointwise("routing", moved_bytes, moved_bytes, routing_kernels, routed=True),
            *self.mlp("expert", work, rows / busy, block.width / shard.expert_tp, busy, self._foreign_rows(work)),
        ]
        if not work.serving and any_(block.bias):
            operators.append(self._biases(work, rows))
        if any_(block.shared_width):
            operators += self.mlp("shared", work, shard.tokens, block.shared_width / shard.tp)
        return operators

    def _biases(self, work: RankWork, rows: Values) -> Pointwise:
        """A grouped GEMM leaves the output's bias to eager code, as in _apply_bias of Megatron's moe/experts.py."""
        values = self.block.bias * rows * self.block.hidden
        return Pointwise("expert_bias", values * BIAS_BYTES[0], values * BIAS_BYTES[1], self.block.bias * 4.0)

    def _routed_values(self, work: RankWork) -> Values:
        return self._routed_rows(work) * self.block.width / work.shard.expert_tp

    def _shared_values(self, work: RankWork) -> Values:
        return work.shard.tokens * self.block.shared_width / work.shard.tp

    def inner_values(self, work: RankWork) -> Values:
        return self._routed_values(work) + self._shared_values(work)

    def _saved_by_routed(self, work: RankWork) -> Tensors:
        return self.saved_by("expert", self._routed_values(work), work.expert_input_bytes, work)

    def _saved_by_shared(self, work: RankWork) -> Tensors:
        return self.saved_by("shared", self._shared_values(work), work.gemm_input_bytes, work)

    def saved(self, work: RankWork) -> Tensors:
        """The experts also keep their own copies of the tokens."""
        tensors, routed = self._saved_by_routed(work), self._routed_rows(work) * self.block.hidden
        if any_(self.block.shared_width):
            tensors = added([tensors, self._saved_by_shared(work)])
        alive_bytes = tensors.forward_bytes + routed * work.device.value_bytes
        return tensors._replace(
            kept_bytes=tensors.kept_bytes + routed * work.expert_input_bytes * self.keeps_input("expert_up", work),
            alternate_bytes=alive_bytes,
            forward_bytes=alive_bytes,
        )

    def repeats_forward(self, work: RankWork) -> Values:
        return 0.0

    def dropped_bytes(self, module: str, work: RankWork, saved: Tensors) -> Values:
        if module == "moe_act":
            return self._saved_by_routed(work).cheap_bytes
        return super().dropped_bytes(module, work, self._saved_by_shared(work) if module == "shared_experts" else saved)

    def all_reduces(self, work: RankWork) -> Values:
        """In training the routed tokens come back by their own collectives, which leaves the shared experts'."""
        return 1.0 if work.serving else 1.0 * (self.block.shared_width > 0)

    def collectives(self, work: RankWork, passes: Passes, times: Pass) -> Exposed:
        """Tokens go to their experts and come back; where experts are split, they are gathered and scattered too."""
        shard, network, top_k = work.shard, passes.network, self.block.top_k
        arriving_bytes = self._routed_rows(work) * (self.block.hidden * work.device.value_bytes)
        sent_bytes = arriving_bytes / shard.expert_tp
        if work.serving:
            return self._shared_by_replicas(work, network)
        group = network.group(shard.ep, shard.expert_tp)
        exchange_s = network.all_to_all(group, sent_bytes)
        if any_(merges := work.framework.dispatcher == "deepep"):
            exchange_s = where(merges, network.dispatch(group, sent_bytes / top_k, top_k), exchange_s)
        split_s = network.all_gather(network.group(shard.expert_tp), arriving_bytes)
        dispatches = 4.0 * (shard.ep > 1) + 2.0 * (shard.expert_tp > 1)
        return Exposed(ep=2 * passes.total * (exchange_s + split_s), dispatches=dispatches)

    def _shared_by_replicas(self, work: RankWork, network: Network) -> Exposed:
        """Inside a tensor-parallel group every rank has every token already, so only other replicas' tokens travel."""
        shard, sharers = work.shard, _sharers(work.shard)
        if not any_(sharers > 1):
            return NO_COLLECTIVES
        own_bytes = shard.tokens * (self.block.hidden * work.device.value_bytes)
        gather_s = network.all_gather(network.group(sharers, shard.tp), sharers * own_bytes)
        # DeepEP has kernels for decoding and others for prompts, and a server picks the faster.
        sent = network.group(shard.ep), own_bytes / shard.tp, self.block.top_k
        exchange_s = minimum(network.dispatch(*sent), network.dispatch(*sent, low_latency=1.0))
        each_s = where(work.framework.all_to_all * (shard.expert_tp == 1), exchange_s, gather_s)
        return Exposed(ep=2 * each_s * (sharers > 1), dispatches=2.0 * (sharers > 1))

    def prefill_values(self, work: RankWork) -> Values:
        return self.block.shared_width * (2 + self.block.gated) / work.shard.tp

    def workspace_values(self, work: RankWork) -> Values:
        """workspace_shapes, in vllm's fused_moe/experts/triton_moe.py."""
        block, width = self.block, self.block.width / work.shard.expert_tp
        return block.top_k * (maximum(width, block.hidden) + maximum(width * (1 + block.gated), block.hidden))
