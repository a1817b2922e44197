# NVIDIA H100 SXM with HBM2e, at full power
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [torchtitan] github.com/pytorch/torchtitan, benchmarks
name: h100-94gb
vendor: nvidia
architecture: hopper
memory_gib: 93.1  # as CUDA reports it
memory_gb_s: 2400  # [torchtitan]
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979, int8: 1979}  # [ml-eng]
matmul_fraction: 0.803  # [ml-eng]
power_w: 700  # assumed: as the H100
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 8
link: switch
link_gb_s: 450  # [ml-eng] NVLink 4
internode_gbps_per_node: 3200  # [ml-eng] DGX H100
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh100(?!.*nvl\b)(.*\b)?94gb?\b', '^nvidia-h100$']
