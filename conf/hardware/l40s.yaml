# NVIDIA L40S
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: l40s
vendor: nvidia
architecture: ada
memory_gib: 44.4  # as CUDA reports it
memory_gb_s: 864  # [ml-eng]
peak_tflops: {fp32: 91.6, fp16: 362, bf16: 362, fp8: 733, int8: 733}  # [ml-eng]
matmul_fraction: 0.68  # the best short bursts in NVIDIA's aiconfigurator-core 0.12.0
power_w: 350  # [ml-eng]
compute_units: 142  # assumed
gpus_per_node: 8
link: pcie
link_gb_s: 31  # [ml-eng] PCIe 4
internode_gbps_per_node: 200  # assumed
host_link_gb_s: 31  # [ml-eng] PCIe 4
driver_names: ['\bl40s\b']
