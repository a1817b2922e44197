# NVIDIA RTX PRO 6000 Blackwell, at 600 W: the Workstation Edition. The Server Edition's memory is about a tenth slower.
# [open-instruct] github.com/allenai/open-instruct, GPU_SPECS in open_instruct/utils.py
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters
# [cputronic] cputronic.com/gpu/compare/nvidia-geforce-rtx-4090-vs-nvidia-rtx-pro-6000-blackwell-max-q (the same chip)
name: rtx-pro-6000
vendor: nvidia
architecture: blackwell-rtx
memory_gib: 95.0  # as CUDA reports it
memory_gb_s: 1792  # [open-instruct]
# bf16 is from [open-instruct]. The others are assumed: each halving of the width doubles it, and fp32 has a quarter.
peak_tflops: {fp32: 126, fp16: 503.8, bf16: 503.8, fp8: 1007.6, int8: 1007.6, fp4: 2015.2}
matmul_fraction: 0.8  # assumed
power_w: 600  # [ml-eng]
compute_units: 188  # [cputronic]
gpus_per_node: 8
link: pcie
link_gb_s: 63  # [cputronic] PCIe 5
internode_gbps_per_node: 200  # assumed
host_link_gb_s: 63  # [cputronic] PCIe 5
driver_names: ['\b(rtx-?)?pro-?6000\b(?!.*max-?q)']
