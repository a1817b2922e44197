# Every key is null until it is given: the engine and the preset then choose. docs/reference.md explains each.
defaults:
  - hydra/meshrunner
  - _self_
  - arch: qwen2vl
  - precision: auto
  - engine: autosp
  - launcher: local
  - workload: auto
  - hardware: detect
  - tracking: null # wandb where WANDB_PROJECT is set, and otherwise none
  - parallelism: none # last, so that a named layout can override other groups

# The layout: gpus = tp * pp * cp * sp * dp.
tp: null
pp: null
vpp: null
cp: null
sp: null
ep: null
dp: null
gpus: null
zero: null
sequence_parallel: null
recompute: null
micro_batch: null

# Training and forward passes.
seq_len: null
global_batch: null
visual_tokens: null
images: null

# Generation.
batch: null
input_len: null
output_len: null
max_ttft_s: null
max_tpot_s: null

# A served load.
rate: null
concurrency: null
requests: null
length_spread: null

# RLHF.
algorithm: null
roles: null
placement: null
samples: null
mini_batches: null
epochs: null
output_spread: null
max_output_len: null
asynchronous: null

# Measuring.
iters: null
warmup: null
budget_s: null
time_limit_s: null
seed: null
device: null
calibration: null
profile: null
env: {}

# The command as a whole.
out: null
prune: null
dry_run: null
repeats: null
paired: null
points: null
cases: null
each_node: null

# Plans.
top: null
total_tokens: null
price_per_gpu_hour: null

# Tuning.
margin: null
chance: null
max_runs: null
max_gpu_hours: null
runs_a_round: null

# Profiling.
parts: null
refresh: null
one_rank: null

hydra:
  # Hydra's grammar refuses many paths, so `out=` reaches it through the environment.
  run:
    dir: ${oc.env:MESHRUNNER_OUT,outputs}
  sweep:
    dir: ${oc.env:MESHRUNNER_OUT,outputs}
  output_subdir: null # the result holds the resolved spec
  job:
    name: meshrunner
    chdir: false
