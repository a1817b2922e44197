# NVIDIA GH200, 144 GB of HBM3e, one to a node
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: gh200-144gb
vendor: nvidia
architecture: hopper
memory_gib: 142.5  # as CUDA reports it
memory_gb_s: 4800  # [ml-eng]
peak_tflops: {fp32: 67, fp16: 989, bf16: 989, fp8: 1979, int8: 1979}  # [ml-eng]
matmul_fraction: 0.838  # [ml-eng]
power_w: 700  # assumed: as the H100
portable_fraction: 0.58  # assumed: without Hopper's warpgroup instructions
compute_units: 132  # [ml-eng]
gpus_per_node: 1
link: switch
link_gb_s: 450  # [ml-eng] NVLink 4
internode_gbps_per_node: 400  # assumed
host_link_gb_s: 450  # [ml-eng] NVLink C2C
driver_names: ['\bgh200(.*\b)?14[14]gb?\b']
