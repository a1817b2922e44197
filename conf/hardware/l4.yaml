# NVIDIA L4
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
# [aic] github.com/ai-dynamo/aiconfigurator, src/aiconfigurator/systems
name: l4
vendor: nvidia
architecture: ada
memory_gib: 22.0  # as CUDA reports it
memory_gb_s: 300  # [aic]
peak_tflops: {fp32: 30, fp16: 121, bf16: 121, fp8: 242, int8: 242}  # [aic]; fp32 assumed
matmul_fraction: 0.75  # assumed
power_w: 72  # [aic]
compute_units: 58  # assumed
gpus_per_node: 8
link: pcie
link_gb_s: 31  # [ml-eng] PCIe 4
internode_gbps_per_node: 200  # assumed
host_link_gb_s: 31  # [ml-eng] PCIe 4
driver_names: ['\bl4\b']
