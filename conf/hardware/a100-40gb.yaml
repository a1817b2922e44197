# NVIDIA A100 SXM, 40 GB
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-analysis] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
name: a100-40gb
vendor: nvidia
architecture: ampere
memory_gib: 39.5  # as CUDA reports it
memory_gb_s: 1555  # [llm-analysis]
peak_tflops: {fp32: 19.5, fp16: 312, bf16: 312, int8: 624}  # [ml-eng]
matmul_fraction: 0.869  # [ml-eng]
power_w: 400  # [ml-eng]
compute_units: 108  # [ml-eng]
gpus_per_node: 8
link: switch
link_gb_s: 300  # [ml-eng] NVLink 3
internode_gbps_per_node: 1600  # assumed: a 200 Gb/s port a GPU
host_link_gb_s: 31  # [ml-eng] PCIe 4
host_speed: 0.75  # assumed: a server of 2020
driver_names: ['\ba100(?!.*pcie\b|(.*\b)?80gb?\b)']
