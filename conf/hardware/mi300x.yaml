# AMD Instinct MI300X
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: mi300x
vendor: amd
architecture: cdna3
memory_gib: 192  # [ml-eng]
memory_gb_s: 5300  # [ml-eng]
peak_tflops: {fp32: 163.4, fp16: 1307, bf16: 1307, fp8: 2610, int8: 2600}  # [ml-eng]
matmul_fraction: 0.514  # [ml-eng]
power_w: 750  # [ml-eng]
compute_units: 304  # [ml-eng] 1,216 matrix cores, four a unit
gpus_per_node: 8
link: mesh
link_gb_s: 448  # [ml-eng] seven XGMI links
internode_gbps_per_node: 3200  # assumed: a 400 Gb/s port a GPU
host_link_gb_s: 63  # [ml-eng] PCIe 5
driver_names: ['\bmi300x']
