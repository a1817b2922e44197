# NVIDIA A100 PCIe, 80 GB, with no bridges
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-analysis] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
name: a100-80gb-pcie
vendor: nvidia
architecture: ampere
memory_gib: 79.2  # as CUDA reports it
memory_gb_s: 1935  # [llm-analysis]
peak_tflops: {fp32: 19.5, fp16: 312, bf16: 312, int8: 624}  # [ml-eng]
matmul_fraction: 0.811  # [ml-eng]
power_w: 300  # [ml-eng]
compute_units: 108  # [ml-eng]
gpus_per_node: 8
link: pcie
link_gb_s: 31  # [ml-eng] PCIe 4
internode_gbps_per_node: 200  # assumed
host_link_gb_s: 31  # [ml-eng] PCIe 4
host_speed: 0.75  # assumed: a server of 2020
driver_names: ['\ba100(?!(.*\b)?40gb?\b).*pcie\b']
