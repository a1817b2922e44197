# NVIDIA A800 SXM: an A100 with less NVLink
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-analysis] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
# [llm-prof] github.com/citsjtu2020/LLM-Prof, hardware_spec.md
name: a800-80gb
vendor: nvidia
architecture: ampere
memory_gib: 79.2  # as CUDA reports it
memory_gb_s: 2039  # [llm-analysis]
peak_tflops: {fp32: 19.5, fp16: 312, bf16: 312, int8: 624}  # [ml-eng]
matmul_fraction: 0.869  # [ml-eng]
power_w: 400  # assumed: as the A100
compute_units: 108  # [ml-eng]
gpus_per_node: 8
link: switch
link_gb_s: 200  # [llm-prof]
internode_gbps_per_node: 1600  # assumed: a 200 Gb/s port a GPU
host_link_gb_s: 31  # [ml-eng] PCIe 4
host_speed: 0.75  # assumed: a server of 2020
driver_names: ['\ba800\b(?!.*pcie\b)']
