# NVIDIA A10G
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-analysis] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
name: a10g
vendor: nvidia
architecture: ampere
memory_gib: 22.0  # as CUDA reports it
memory_gb_s: 600  # [llm-analysis]
peak_tflops: {fp32: 31, fp16: 70, bf16: 70, int8: 140}  # [llm-analysis]; fp32 assumed
matmul_fraction: 0.9  # assumed
compute_units: 80  # assumed
gpus_per_node: 8
link: pcie
link_gb_s: 31  # [ml-eng] PCIe 4
internode_gbps_per_node: 200  # assumed
host_link_gb_s: 31  # [ml-eng] PCIe 4
host_speed: 0.75  # assumed: a server of 2020
driver_names: ['\ba10g\b']
