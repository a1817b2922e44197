# NVIDIA GB300 in an NVL72 rack
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [aic] github.com/ai-dynamo/aiconfigurator, src/aiconfigurator/systems
name: gb300
vendor: nvidia
architecture: blackwell
memory_gib: 277  # [aic]
memory_gb_s: 8000  # [ml-eng]
peak_tflops: {fp32: 80, fp16: 2500, bf16: 2500, fp8: 5000, fp4: 15000, int8: 165}  # [ml-eng]; int8 [aic]; fp4 NVIDIA's data sheet, as quoted
matmul_fraction: 0.729  # assumed: as the GB200
power_w: 1400  # [ml-eng]
portable_fraction: 0.3  # assumed: without Blackwell's own matrix instructions
compute_units: 152  # assumed
gpus_per_node: 4  # [aic]
link: switch
link_gb_s: 900  # [ml-eng] NVLink 5
link_domain: 72  # [aic] one rack
internode_gbps_per_node: 3200  # assumed: an 800 Gb/s port a GPU
host_link_gb_s: 225  # [ml-eng] NVLink C2C, shared by two GPUs
driver_names: ['\bgb300']
