"""The time of each collective, against hand calculations and against NVIDIA's timings."""

import numpy as np
import pytest
from estimate_specs import spec_of

from runner.core.hardware import load_preset
from runner.estimate.collectives import Network
from runner.estimate.constants import Constants, priors
from runner.estimate.device import describe
from runner.estimate.links import Curve, Curves
from runner.estimate.predict import predict
from runner.estimate.values import stack_records

TERABYTE, MIB = 1e12, 2**20


def device_of(hardware, **changed):
    return describe(load_preset(hardware).model_copy(update=changed), "bf16", None, training=True)


def ideal(hardware, **changed):
    """Every link runs at its rating."""
    curves = Curves(*[Curve(start_s=0.0, hop_s=0.0, share=1.0)] * len(Curves._fields))
    constants = Constants(**priors().constants | {"network_efficiency": 1.0})
    return Network(device_of(hardware, **changed), constants, curves)


def fitted(hardware):
    return Network(device_of(hardware), priors().values)


@pytest.mark.parametrize(
    ("hardware", "size", "stride", "gb_s"),
    [
        ("h100-80gb", 8, 1, 450),  # NVLink
        ("h100-80gb", 8, 8, 50),  # one port of 400 Gb/s
        ("h100-80gb", 16, 2, 200),  # four ports
        ("h800", 16, 1, 200),  # eight ports are faster than its NVLink
        ("gb200", 16, 4, 900),  # the rack's NVLink
        ("mi300x", 2, 1, 64),  # one wire of the mesh
    ],
)
def test_a_ring_runs_at_the_speed_of_the_link_that_it_crosses(hardware, size, stride, gb_s):
    network = ideal(hardware)
    seconds = network.all_reduce(network.group(size, stride), TERABYTE)
    assert seconds == pytest.approx(2 * (size - 1) / size * 1e3 / gb_s, rel=1e-3)


@pytest.mark.parametrize(
    ("node_gbps", "stride", "gb_s"),
    [(800, 1, 25), (800, 2, 12.5), (800, 8, 12.5), (1600, 1, 25), (1600, 8, 25), (100, 1, 12.5), (100, 4, 3.125)],
)
def test_a_send_to_the_next_node_has_one_port_and_shares_it_with_the_rings_beside_it(node_gbps, stride, gb_s):
    network = ideal("a100-80gb", internode_gbps_per_node=node_gbps)  # its ports have at most 200 Gb/s
    assert network.send(network.group(32, stride), TERABYTE) == pytest.approx(1e3 / gb_s, rel=1e-3)


def test_deepep_crosses_the_network_once_for_each_other_node_and_its_fast_kernels_once_for_each_expert():
    network = ideal("h100-80gb", link_gb_s=1e9)
    group = network.group(32)
    assert network.dispatch(group, TERABYTE, 8) == pytest.approx(3 * (1 - 0.75**8) * 1e3 / 50, rel=1e-3)
    assert network.dispatch(group, TERABYTE, 8, low_latency=1.0) == pytest.approx(8 * 0.75 * 1e3 / 50, rel=1e-3)


@pytest.mark.parametrize(
    ("hardware", "collective", "size", "whole_bytes", "microseconds"),
    [  # from aiconfigurator-core 0.12.0
        ("a100-80gb", "all_reduce", 8, 2 * MIB, 54),
        ("h100-80gb", "all_gather", 2, 32 * MIB, 93),
        ("h100-80gb", "all_reduce", 4, 512 * MIB, 2300),
        ("h100-80gb", "all_reduce", 8, 512 * MIB, 2111),  # the switch does the sums
        ("h100-80gb", "all_to_all", 8, 128 * MIB, 402),
        ("b200", "all_gather", 8, 512, 16),
        ("gb200", "all_reduce", 4, 128 * MIB, 342),
        ("rtx-pro-6000", "all_reduce", 8, 32 * MIB, 2494),
    ],
)
def test_collectives_take_about_what_nvidia_timed(hardware, collective, size, whole_bytes, microseconds):
    network = fitted(hardware)
    assert 1e6 * getattr(network, collective)(network.group(size), whole_bytes) == pytest.approx(microseconds, rel=0.15)


def test_a_servers_own_all_reduce_is_quick_inside_a_node_and_is_nccls_between_nodes():
    network = fitted("h100-80gb")
    inside, across = network.group(8), network.group(16)
    assert network.all_reduce(inside, 16384, one_kernel=1.0) < network.all_reduce(inside, 16384) / 3  # 4 us, and 17
    assert network.all_reduce(across, 16384, one_kernel=1.0) == network.all_reduce(across, 16384)


def test_a_group_of_one_sends_nothing():
    network = fitted("h100-80gb")
    alone = network.group(1, 8)
    collectives = network.all_gather, network.all_reduce, network.all_to_all, network.send
    assert [collective(alone, MIB) for collective in collectives] + [network.dispatch(alone, MIB, 8)] == [0] * 5


def test_many_devices_at_once_each_keep_their_own_curves():
    names = ["b200", "l40s", "h100-80gb", "mi300x", "b200", "a100-80gb"]
    network = Network(stack_records([device_of(name) for name in names]), priors().values)
    together = network.all_reduce(network.group(np.full(len(names), 8.0)), 8 * MIB)
    assert together == pytest.approx([one.all_reduce(one.group(8.0), 8 * MIB) for one in map(fitted, names)])


def test_tensor_parallel_overlap_needs_the_fast_link():
    def exposed_s(tp, overlap):
        job = {"gpus": 16, "tp": tp, "sequence_parallel": True, "engine": {"tp_overlap": overlap}}
        return predict(spec_of("gpt3-175b", **job))["breakdown_s"]["tp"]

    assert exposed_s(8, True) < 0.5 * exposed_s(8, False) and exposed_s(16, True) == exposed_s(16, False)
