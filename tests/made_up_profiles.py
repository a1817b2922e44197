"""Timings that tests make up, so that they know what an estimate should make of them."""

from runner.core.hardware import load_preset
from runner.estimate.measured import location, store
from runner.estimate.measured.store import Timing

H100 = load_preset("h100-80gb")


def linear(rows, inputs, outputs, forward_s, backward_s=None, variant="bf16"):
    seconds = {"forward": forward_s} | ({"backward": backward_s} if backward_s else {})
    shape = {"rows": rows, "inputs": inputs, "outputs": outputs, "groups": 1}
    return Timing(kind="linear", variant=variant, shape=shape, seconds=seconds)


def llama_8b_linears(tflops=300, rows=4096):
    """All of Llama 3 8B's linear layers, at one speed."""
    shapes = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096), (4096, 128256)
    times_s = [2 * rows * inputs * outputs / (tflops * 1e12) for inputs, outputs in shapes]
    return [linear(rows, *shape, time_s, 2 * time_s) for shape, time_s in zip(shapes, times_s, strict=True)]


def keep(root, timings, hardware=H100, software="torch-2.0"):
    """Adds them to a store, and gives the pin."""
    folder = location.device_folder(root, hardware) / software
    store.append(folder, hardware, {}, timings)
    return store.newest_pin(folder)
