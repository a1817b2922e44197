# NVIDIA H200 SXM
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: h200
vendor: nvidia
architecture: hopper
memory_gib: 139.8  # as CUDA reports it
memory_gb_s: 4800  # [ml-eng]
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979, int8: 1979}  # [ml-eng]
matmul_fraction: 0.803  # [ml-eng]
power_w: 700  # [ml-eng]
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 8
link: switch
link_gb_s: 450  # [ml-eng] NVLink 4
internode_gbps_per_node: 3200  # [ml-eng] DGX H100
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh200(?!.*(pcie|nvl)\b)']
