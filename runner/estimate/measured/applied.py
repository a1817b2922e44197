"""A setting with a profile's times in it."""

from dataclasses import replace
from functools import lru_cache

from runner.core.hardware import Hardware
from runner.estimate.device import Device
from runner.estimate.frameworks import Framework
from runner.estimate.measured import store
from runner.estimate.measured.kernels import Measured, operator_tables
from runner.estimate.measured.layers import LAYERS, block_kind, layers_variant, with_layers
from runner.estimate.measured.network import MeasuredLinks, link_tables
from runner.estimate.measured.shapes import Variants
from runner.estimate.setting import PendingProfile, Setting

NUDGE = 1e-4


def with_profile(setting: Setting) -> Setting:
    """With its timings built, if it waits for any."""
    if not isinstance(pending := setting.kernels, PendingProfile):
        return setting
    layers = layers_variant(pending.framework_name, pending.precision, pending.workload)
    described = pending.hardware_json, pending.precision, pending.device, pending.framework
    kernels, network = _measured(pending.pin, *described, layers, block_kind(pending.shape))
    return replace(setting, kernels=kernels, network=network)


def nudged(setting: Setting) -> Setting:
    """With every measured time inside the sampled range raised by the share NUDGE."""
    assert isinstance(setting.kernels, Measured) and isinstance(setting.network, MeasuredLinks)
    return replace(
        setting, kernels=replace(setting.kernels, nudge=NUDGE), network=replace(setting.network, nudge=NUDGE)
    )


@lru_cache(maxsize=256)
def _measured(
    pin: str,
    hardware_json: str,
    precision: str,
    device: Device,
    framework: Framework,
    layers: str,
    kind: tuple[float, ...],
) -> tuple[Measured, MeasuredLinks]:
    profile, hardware = store.load(pin), Hardware.model_validate_json(hardware_json)
    variants = Variants.of(hardware, precision, device, framework)
    try:
        operators = Measured(variants, operator_tables(profile, variants, device, framework))
        links = link_tables(profile, hardware, device)
        return with_layers(operators, links, profile.of_kind(LAYERS, layers), kind, hardware)
    except KeyError as error:
        raise store.damaged(pin, f"a timing lacks {error}") from None
