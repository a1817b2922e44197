# NVIDIA GeForce RTX 5090
# [spheron] spheron.network/blog/nvidia-rtx-5090-specs
# [llm.c] github.com/karpathy/llm.c, llmc/mfu.h: the RTX 4090's rates, scaled to 680 tensor cores at 2,407 MHz
name: rtx-5090
vendor: nvidia
architecture: blackwell-rtx
memory_gib: 31.4  # as CUDA reports it
memory_gb_s: 1792  # [spheron]
# GeForce cards run 16 and 8 bits at half rate when they accumulate in fp32, as training does.
peak_tflops: {fp32: 105, fp16: 209.5, bf16: 209.5, fp8: 419, int8: 838, fp4: 1676}  # [llm.c]; fp32 and fp4 [spheron]
matmul_fraction: 0.95  # assumed: at half rate the tensor cores are easily kept busy
power_w: 575  # [spheron]
compute_units: 170  # [spheron]
gpus_per_node: 8
link: pcie
link_gb_s: 31  # assumed: half of PCIe 5, since GeForce cards have no peer-to-peer copies and go through the host
internode_gbps_per_node: 25  # assumed
host_link_gb_s: 63  # [spheron] PCIe 5
driver_names: ['\b(rtx)?5090\b(?!-(d|laptop|mobile)\b)']
