# NVIDIA H100 NVL, 94 GB; its bridges join pairs only, and are left out
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [nvidia] the table of nvidia.com/en-us/data-center/h100, as others quote it; torchtitan's MFU takes the same 835
name: h100-nvl
vendor: nvidia
architecture: hopper
memory_gib: 93.1  # as CUDA reports it
memory_gb_s: 3900  # [ml-eng]
peak_tflops: {fp32: 60, fp16: 835, bf16: 835, fp8: 1670, int8: 1670}  # [nvidia] half the figures with sparsity, but for fp32
matmul_fraction: 0.803  # assumed: as the H100 SXM
power_w: 400  # [ml-eng]
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 8
link: pcie
link_gb_s: 63  # [ml-eng] PCIe 5
internode_gbps_per_node: 400  # assumed
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh100.*nvl\b']
