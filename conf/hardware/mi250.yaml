# One of the two dies of an AMD MI250, which software sees as a GPU
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: mi250
vendor: amd
architecture: cdna2
memory_gib: 64  # [ml-eng] half a card
memory_gb_s: 1640  # [ml-eng] half a card
peak_tflops: {fp32: 22.6, fp16: 181, bf16: 181, int8: 181}  # [ml-eng] half a card
matmul_fraction: 0.7  # assumed
power_w: 280  # assumed: as the MI250X
compute_units: 104  # assumed
gpus_per_node: 8
link: switch
link_gb_s: 100  # assumed: a ring over two of the 50 GB/s links of [ml-eng]
internode_gbps_per_node: 800  # [ml-eng] Slingshot
host_link_gb_s: 31  # assumed
host_speed: 0.8  # assumed: a server of 2021
driver_names: ['\bmi250\b']
