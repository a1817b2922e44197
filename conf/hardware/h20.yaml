# NVIDIA H20, 96 GB
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-prof] github.com/citsjtu2020/LLM-Prof, hardware_spec.md
name: h20
vendor: nvidia
architecture: hopper
memory_gib: 95.0  # as CUDA reports it
memory_gb_s: 4022  # [llm-prof]
peak_tflops: {fp32: 44, fp16: 148, bf16: 148, fp8: 296, int8: 296}  # [llm-prof]; fp32 assumed
matmul_fraction: 0.95  # assumed: far from its power limit
portable_fraction: 0.66  # assumed: without Hopper's warpgroup instructions
compute_units: 78  # assumed
gpus_per_node: 8
link: switch
link_gb_s: 450  # [ml-eng] NVLink 4
internode_gbps_per_node: 1600  # assumed
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bh20\b(?!-3e)']
