# NVIDIA RTX A6000, with no NVLink bridge
# [open-instruct] github.com/allenai/open-instruct, GPU_SPECS in open_instruct/utils.py
# [lightning] github.com/Lightning-AI/pytorch-lightning, src/lightning/fabric/utilities/throughput.py
# [sysrqmts] sysrqmts.com/es/gpus/compare/nvidia-rtx-a6000-vs-nvidia-tesla-p40
name: rtx-a6000
vendor: nvidia
architecture: ampere
memory_gib: 47.4  # assumed: 48 GiB less the driver's part, with ECC off
memory_gb_s: 768  # [open-instruct]
peak_tflops: {fp32: 38.7, fp16: 155, bf16: 155, int8: 309.7}  # [open-instruct]; fp32 and int8 [lightning]
matmul_fraction: 0.8  # assumed
power_w: 300  # [sysrqmts]
compute_units: 84  # [sysrqmts]
gpus_per_node: 8
link: pcie
link_gb_s: 31  # [sysrqmts] PCIe 4
internode_gbps_per_node: 100  # assumed
host_link_gb_s: 31  # [sysrqmts] PCIe 4
host_speed: 0.75  # assumed: a server of 2020
driver_names: ['\b(rtx)?a6000\b(?!-ada\b)']
