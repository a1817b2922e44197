# Predicts time and memory, and runs nothing. docs/estimator.md explains each key.
name: estimator
framework: null  # megatron-core, or vllm for generation and serving
year: null
transformer_engine: null
flash_attention: null
overlap: null
fusions:
  masked_softmax: null
  bias_activation: null
  bias_dropout: null
  rotary: null
  gradient_accumulation: null
  cross_entropy: null
  grouped_experts: null
  expert_permutation: null
tp_overlap: null
dispatcher: null
ends_as_layers: null
compile: null
fused_kernels: null
tiled_mlp: null
optimizer: null
fp8_recipe: null
fp8_params: null
optimizer_offload: null
param_offload: null
activation_offload: null
loss_tile: null
kv_precision: null
eager: null
memory_share: null
dp_attention: null
all_to_all: null
balanced_routing: null
