# NVIDIA H100 PCIe, 80 GB, with no bridges
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: h100-pcie
vendor: nvidia
architecture: hopper
memory_gib: 79.2  # as CUDA reports it
memory_gb_s: 2000  # [ml-eng]
peak_tflops: {fp32: 51, fp16: 756, bf16: 756, fp8: 1513, int8: 1513}  # [ml-eng]
matmul_fraction: 0.803  # assumed: as the H100 SXM
power_w: 350  # assumed
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 114  # assumed
gpus_per_node: 8
link: pcie
link_gb_s: 63  # [ml-eng] PCIe 5
internode_gbps_per_node: 400  # assumed
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh100(?!.*nvl\b).*pcie\b']
