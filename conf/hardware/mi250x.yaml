# One of the two dies of an AMD MI250X, which software sees as a GPU
# [ml-eng] github.com/stas00/ml-engineering, compute/accelerator and network chapters (vendors' datasheets, matmul survey)
name: mi250x
vendor: amd
architecture: cdna2
memory_gib: 64  # [ml-eng] half a card
memory_gb_s: 1640  # [ml-eng] half a card
peak_tflops: {fp32: 24, fp16: 191.5, bf16: 191.5, int8: 191.5}  # [ml-eng] half a card
matmul_fraction: 0.7  # assumed
power_w: 280  # [ml-eng] half a card
compute_units: 110  # [ml-eng] 880 matrix cores a card, four a unit
gpus_per_node: 8
link: switch
link_gb_s: 100  # assumed: a ring over two of the 50 GB/s links of [ml-eng]
internode_gbps_per_node: 800  # [ml-eng] Slingshot
host_link_gb_s: 31  # assumed
host_speed: 0.8  # assumed: a server of 2021
driver_names: ['\bmi250x']
