# NVIDIA GeForce RTX 4090
# [llm.c] github.com/karpathy/llm.c, llmc/mfu.h (NVIDIA's Ada whitepaper)
# [hmc] hmc-tech.com/gpus/nvidia-geforce-rtx-4090-vs-nvidia-rtx-pro-5000-blackwell
name: rtx-4090
vendor: nvidia
architecture: ada
memory_gib: 23.5  # as CUDA reports it
memory_gb_s: 1008  # [hmc]
# GeForce cards run at half rate when they accumulate in fp32, as training does.
peak_tflops: {fp32: 82.6, fp16: 165.2, bf16: 165.2, fp8: 330.3, int8: 660.6}  # [llm.c]; int8 [hmc]
matmul_fraction: 0.95  # assumed: at half rate the tensor cores are easily kept busy
power_w: 450  # [hmc]
compute_units: 128  # [hmc]
gpus_per_node: 8
link: pcie
link_gb_s: 16  # assumed: half of PCIe 4, since GeForce cards have no peer-to-peer copies and go through the host
internode_gbps_per_node: 25  # assumed
host_link_gb_s: 31  # PCIe 4
driver_names: ['\b(rtx)?4090\b(?!-(d|laptop|mobile)\b)']
