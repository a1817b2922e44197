# NVIDIA H200 NVL, 141 GB, which is the PCIe card; its bridges join two or four only, and are left out
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [nvidia] the table of nvidia.com/en-us/data-center/h200, as others quote it
name: h200-nvl
vendor: nvidia
architecture: hopper
memory_gib: 139.8  # as CUDA reports it
memory_gb_s: 4800  # [nvidia]
peak_tflops: {fp32: 60, fp16: 835, bf16: 835, fp8: 1670, int8: 1670}  # [nvidia] half the figures with sparsity, but for fp32
matmul_fraction: 0.803  # assumed: as the H100 SXM
power_w: 600  # [ml-eng]
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 8
link: pcie
link_gb_s: 63  # [ml-eng] PCIe 5
internode_gbps_per_node: 400  # assumed
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh200.*(pcie|nvl)\b']
