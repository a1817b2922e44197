# NVIDIA B200 SXM
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: b200
vendor: nvidia
architecture: blackwell
memory_gib: 178.4  # as CUDA reports it
memory_gb_s: 8000  # [ml-eng]
peak_tflops: {fp32: 80, fp16: 2250, bf16: 2250, fp8: 4500, fp4: 9000, int8: 4500}  # [ml-eng]
matmul_fraction: 0.776  # [ml-eng]
power_w: 1000  # [ml-eng]
portable_fraction: 0.3  # assumed: without Blackwell's own matrix instructions
compute_units: 148  # assumed
gpus_per_node: 8
link: switch
link_gb_s: 900  # [ml-eng] NVLink 5
internode_gbps_per_node: 3200  # [ml-eng] P6-B200
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bb200']
