# GPT pretraining under Megatron. docs/reference.md explains each key.
name: megatron
python: null     # the worker's interpreter
code_base: null  # a checkout of Megatron-LM or Megatron-DeepSpeed; null is the megatron-core package
framework: null  # with `year`, what the estimator takes the run for
year: null

# Kernels. Null is on wherever it can run.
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
balanced_routing: null  # tokens go evenly to the experts; null is on

# A recipe's switches. Null is off, and a plan may switch on those that do not change what is trained.
tp_overlap: null  # sequence-parallel collectives overlap their GEMMs
dispatcher: null  # alltoall, or deepep
eager: null       # false replays CUDA graphs of the layers
fp8_recipe: null  # delayed, or tensorwise, blockwise or mxfp8
fp8_params: null  # the weights are kept and gathered in fp8
optimizer: null   # adam, or adam_8bit or muon
optimizer_offload: false
param_offload: null  # Megatron-DeepSpeed at zero=3
activation_offload: null
ends_as_layers: false  # the embedding and the loss each take a layer's place in the pipeline

lr: 1.0e-4
min_lr: 0.0
lr_decay_style: constant
lr_warmup_iters: 0
weight_decay: 0.1
clip_grad: 1.0
init_std: 0.02
dropout: 0.0
loss_scale: null  # fp16: a fixed scale; null is dynamic, from 2 ** initial_scale_power
initial_scale_power: 16
prescale_gradients: false

data: null       # an indexed dataset's prefix, or a JSONL file or URL; null is random tokens
text_key: text
tokenizer: null  # a tokenizer.json, a folder or a hub id; null takes bytes for tokens
cache: null
download_limit_s: 600

profile: false  # trace one more, untimed step, and measure where its time goes
extra_args: []  # more of Megatron's own flags
