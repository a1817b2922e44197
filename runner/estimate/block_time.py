"""The time that one micro-batch spends in each piece of the model: a layer, the embedding and tower, the head."""

from typing import NamedTuple

from runner.estimate import operators
from runner.estimate.collectives import Network
from runner.estimate.kernels import Kernels, Pass
from runner.estimate.operators import LocalBatch, Operator
from runner.estimate.shape import Shape
from runner.estimate.step import ShardedStep
from runner.estimate.values import Values, any_, maximum, where

ROUTING_KERNELS = 20.0
"""Scores, top-k, the balancing loss, counts, sorts and copies."""
ALTERNATE_SHARE = 0.4
"""Of a block's products, the share of the work in every second one: keys, attention's output and the up projection."""


class Piece(NamedTuple):
    """Seconds that one micro-batch spends in a piece of the model, forward and backward."""

    compute: Values = 0.0
    tp: Values = 0.0
    sp: Values = 0.0
    cp: Values = 0.0
    ep: Values = 0.0
    dispatch: Values = 0.0
    """On the host, which runs ahead of the device where it can."""

    @property
    def device_s(self) -> Values:
        return self.compute + self.tp + self.sp + self.cp + self.ep


class BlockTime:
    def __init__(self, step: ShardedStep) -> None:
        setting = step.setting
        self.step, self.layouts, self.framework, self.device = step, step.layouts, setting.framework, setting.device
        self.kernels: Kernels = setting.kernels(setting.device, setting.framework, setting.constants, step.gpus)
        self.network: Network = setting.network(setting.device, setting.constants)
        # Ranks are numbered tp first, then sp, cp, dp and pp, as in Megatron.
        self.tp_group = self.network.group(step.layouts.tp)
        self.passes = 1 + step.training + step.full_recompute
        """How often a micro-batch goes through each of a layer's collectives."""
        self.dispatch_s = self.kernels.dispatch_s

    def pieces(self) -> tuple[Piece, ...]:
        """A dense layer, a layer with experts, what comes before the layers, and what comes after."""
        return (*self._layers(), self._front(), self._head())

    def _run(self, listed: list[Operator]) -> Pass:
        return self.kernels.run(listed, backward=self.step.training)

    def _layers(self) -> tuple[Piece, Piece]:
        """A dense layer, and one with experts."""
        step, shape, seq_len = self.step, self.step.setting.shape, self.layouts.seq_len
        front, shared = self._attention(shape, step.shard, seq_len, operators.causal_pairs(shape, seq_len), seq_len**2)
        dense = mixed = Piece()
        if any_(shape.layers > shape.moe_layers):
            dense = self._dense_layer(shape, step.shard, front, shared)
        if any_(shape.moe_layers):
            listed = operators.mixture(
                shape, step.shard, self.device, self.framework, step.expert_load, ROUTING_KERNELS
            )
            ep_s, ep_calls = self._expert_exchange(shape, step.shard)
            shared = shared._replace(ep=ep_s, dispatch=shared.dispatch + ep_calls * self.passes * self.dispatch_s)
            halves = 1.0 + (shape.shared_expert_ffn_hidden > 0)
            mixed = self._layer(shape, step.shard, front.then(self._run(listed)), shared, halves)
        return dense, mixed

    def _attention(
        self, shape: Shape, shard: LocalBatch, length: Values, pairs: Values, square: Values
    ) -> tuple[Pass, Piece]:
        """A block but for its MLP, and the communication that Ulysses and the ring add to it."""
        layouts, network, cp = self.layouts, self.network, self.layouts.cp
        drops = operators.dropout(shape, self.framework) * self.step.training
        # The ring cuts attention into cp kernels, each over one rank's keys.
        core = operators.attention(shape, shard, length / cp, pairs / (cp * cp), square / (cp * cp), drops)
        core_pass = Pass(*(cp * value for value in self._run([core])))
        around = self._run(operators.around_attention(shape, shard, self.device, self.framework, drops))
        token_bytes = core.sequences * core.queries * self.device.value_bytes * (core.qk_dim + core.v_dim)
        sp_s = cp_s = calls = 0.0
        if any_(layouts.sp > 1):
            # Ulysses: queries, keys, values and outputs each change hands, and are packed for it.
            sent_bytes = (layouts.sp > 1) * token_bytes * (core.heads + core.kv_heads)
            exchange_s = 4 * network.all_to_all(network.group(layouts.sp, layouts.tp), sent_bytes / 4)
            sp_s = self.passes * (exchange_s + self.kernels.stream(4 * sent_bytes))
            calls = 12.0 * (layouts.sp > 1)
        if any_(cp > 1):
            # The ring: keys and values travel beside the kernels; backward, so do their gradients.
            ring_s = (cp - 1) * network.send(network.group(cp, layouts.tp * layouts.sp), token_bytes * core.kv_heads)
            merge_s = (cp - 1) * self.kernels.stream(1.5 * token_bytes * core.heads, 2.0)
            cp_s = (self.passes - self.step.training) * (network.exposed(ring_s, core_pass.attention_s) + merge_s)
            cp_s = cp_s + self.step.training * (network.exposed(2 * ring_s, core_pass.backward_s) + merge_s)
            calls = calls + 2 * (cp - 1)
        return around.then(core_pass), Piece(sp=sp_s, cp=cp_s, dispatch=calls * self.passes * self.dispatch_s)

    def _dense_layer(self, shape: Shape, shard: LocalBatch, front: Pass, shared: Piece) -> Piece:
        *inner, last = operators.dense_mlp(shape, shard, self.device, self.framework)
        down = self._run([last])
        layer = self._layer(shape, shard, front.then(self._run(inner)).then(down), shared, 2.0)
        skipped_s = self.step.full_recompute * self.framework.recompute_stops_early * down.linear_s
        return layer._replace(compute=layer.compute - skipped_s)

    def _layer(self, shape: Shape, shard: LocalBatch, work: Pass, shared: Piece, halves: Values) -> Piece:
        """`halves` counts those of attention and MLP that are split over the tensor-parallel group."""
        step, policy = self.step, self.framework.selective
        forward_s = work.forward_s
        redone_s = step.full_recompute * forward_s
        if any_(step.selective_recompute):
            drops_scores = maximum(policy == "attention", 1 - self.framework.flash_attention)
            others_s = work.pointwise_s * where(policy == "alternate", 1.0, 0.5)
            others_s = others_s + (policy == "alternate") * ALTERNATE_SHARE * work.linear_s
            redone_s = redone_s + step.selective_recompute * where(drops_scores, work.attention_s, others_s)
        dispatches = (work.kernels + 2 * halves * (shard.tp > 1)) * (self.passes + step.training)
        return shared._replace(
            compute=forward_s + work.backward_s + redone_s,
            tp=halves * self._tensor_parallel(shape, shard, work.linear_s / halves),
            dispatch=shared.dispatch + dispatches * self.dispatch_s,
        )

    def _tensor_parallel(self, shape: Shape, shard: LocalBatch, products_s: Values) -> Values:
        """For one pair of column- and row-parallel products, as in Megatron's tensor_parallel/layers.py."""
        if not any_(shard.tp > 1):
            return 0.0
        step, framework, network, sharded = self.step, self.framework, self.network, self.layouts.sequence_parallel
        # An all-reduce is a reduce-scatter and an all-gather.
        state_bytes = shard.tokens * (shape.hidden * self.device.value_bytes)
        half_s = network.all_gather(self.tp_group, state_bytes, halved=1 - sharded)
        forward_s = 2 * half_s - framework.tp_overlap * sharded * (2 * half_s - network.exposed(2 * half_s, products_s))
        if not step.training:
            return forward_s
        # Backward, a sharded input is gathered again, and that and the reduction run beside the products.
        beside_s = network.exposed(2 * half_s, framework.tp_backward_overlap * (1 + sharded) / 2 * products_s)
        return (1 + step.full_recompute + sharded / 2) * forward_s + beside_s

    def _expert_exchange(self, shape: Shape, shard: LocalBatch) -> tuple[Values, Values]:
        """Tokens go to their experts and come back; where experts are split, they are gathered and scattered too."""
        network, row_bytes = self.network, shape.hidden * self.device.value_bytes
        arriving_bytes = operators.routed_rows(shape, shard) * self.step.expert_load * row_bytes
        group = network.group(shard.ep, shard.expert_tp)
        nodes, top_k = group.size / group.local, maximum(shape.top_k, 1.0)
        merged_share = where(self.framework.node_dispatch, nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k, 1.0)
        exchange_s = network.all_to_all(group, arriving_bytes / shard.expert_tp, merged_share)
        split_s = network.all_gather(network.group(shard.expert_tp), arriving_bytes)
        return 2 * self.passes * (exchange_s + split_s), 4.0 * (shard.ep > 1) + 2.0 * (shard.expert_tp > 1)

    def _end(self, listed: list[Operator]) -> Piece:
        """Embedding or head: never recomputed, and with one all-reduce."""
        work, state_bytes = self._run(listed), self.step.setting.shape.hidden * self.device.value_bytes
        whole = 1 - self.layouts.sequence_parallel
        tp_s = 2 * self.network.all_gather(self.tp_group, self.step.shard.tokens * state_bytes, halved=whole)
        dispatch_s = work.kernels * (1 + 2 * self.step.training) * self.kernels.ends_dispatch_s
        return Piece(work.forward_s + work.backward_s, tp_s, dispatch=dispatch_s)

    def _front(self) -> Piece:
        step, tower, shard = self.step, self.step.setting.tower, self.step.tower_shard
        listed = operators.embedding(step.setting.shape, step.shard, self.device, self.framework)
        if not any_(tower.positions):
            return self._end(listed)
        blocks, length = tower.blocks, maximum(tower.positions, 1.0)
        front, shared = self._attention(blocks, shard, length, tower.pairs, maximum(tower.pairs, 1.0))
        layer, layers = self._dense_layer(blocks, shard, front, shared), blocks.layers * (tower.positions > 0)
        ends = self._end(listed + operators.tower_ends(tower, shard))
        return Piece(*(end + layers * each for end, each in zip(ends, layer, strict=True)))

    def _head(self) -> Piece:
        step, half_bytes = self.step, self.framework.loss_traffic_bytes / 2
        return self._end(operators.head(step.setting.shape, step.shard.tokens, step.shard.tp, half_bytes, half_bytes))
