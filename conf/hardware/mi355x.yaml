# AMD Instinct MI355X
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: mi355x
vendor: amd
architecture: cdna4
memory_gib: 288  # [ml-eng]
memory_gb_s: 8000  # [ml-eng]
peak_tflops: {fp32: 157.3, fp16: 2500, bf16: 2500, fp8: 5000, fp4: 10000, int8: 5000}  # [ml-eng]; fp4 assumed: twice fp8
matmul_fraction: 0.626  # [ml-eng] 1,565 TFLOP/s
power_w: 1400  # [ml-eng]
compute_units: 256  # [ml-eng] 1,024 matrix cores, four a unit
gpus_per_node: 8
link: mesh
link_gb_s: 535.5  # [ml-eng] seven XGMI links
internode_gbps_per_node: 3200  # assumed: a 400 Gb/s port a GPU
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bmi355']
