# NVIDIA V100 SXM, 32 GB
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [llm-analysis] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
name: v100-32gb
vendor: nvidia
architecture: volta
memory_gib: 31.7  # as CUDA reports it
memory_gb_s: 900  # [llm-analysis]
peak_tflops: {fp32: 15.7, fp16: 125}  # [llm-analysis]; fp32 assumed
matmul_fraction: 0.8  # assumed
compute_units: 80  # assumed
gpus_per_node: 8
link: switch
link_gb_s: 150  # [ml-eng] NVLink 2
internode_gbps_per_node: 400  # assumed: four 100 Gb/s ports
host_link_gb_s: 16  # [llm-analysis] PCIe 3
host_speed: 0.6  # assumed: a server of 2018
driver_names: ['\bv100(?!.*pcie\b|(.*\b)?16gb?\b)']
