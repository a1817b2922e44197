# NVIDIA H800 SXM: an H100 with less NVLink
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-prof] github.com/citsjtu2020/LLM-Prof, hardware_spec.md
name: h800
vendor: nvidia
architecture: hopper
memory_gib: 79.2  # as CUDA reports it
memory_gb_s: 3350  # [ml-eng]
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979, int8: 1979}  # [ml-eng]
matmul_fraction: 0.803  # [ml-eng]
power_w: 700  # assumed: as the H100
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 8
link: switch
link_gb_s: 200  # [llm-prof]
internode_gbps_per_node: 3200  # [ml-eng] DGX H100
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh800\b(?!.*(pcie|nvl)\b)']
