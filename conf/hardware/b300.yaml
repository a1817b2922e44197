# NVIDIA B300 SXM
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [aic] github.com/ai-dynamo/aiconfigurator, src/aiconfigurator/systems
name: b300
vendor: nvidia
architecture: blackwell
memory_gib: 268  # [aic]
memory_gb_s: 7750  # [aic]
peak_tflops: {fp32: 80, fp16: 2250, bf16: 2250, fp8: 4500, fp4: 14000, int8: 153.5}  # [ml-eng]; int8 [aic]; fp4 NVIDIA's data sheet, as quoted
matmul_fraction: 0.786  # [ml-eng]
power_w: 1100  # [aic]
portable_fraction: 0.3  # assumed: without Blackwell's own matrix instructions
compute_units: 148  # assumed
gpus_per_node: 8
link: switch
link_gb_s: 900  # [ml-eng] NVLink 5
internode_gbps_per_node: 6400  # [ml-eng] DGX B300
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bb300']
