# Real transformers models under DeepSpeed, with Ulysses sequence parallelism. See docs/autosp.md.
name: autosp
python: null       # the worker's interpreter
strategy: ulysses  # or stock: DeepSpeed's own wrapper, forward only, on the skeleton of its benchmark
loss_tile: 1024    # tokens whose logits exist at once; 0 holds all of a rank's
lr: 1.0e-4         # the learning rate
optimizer: null    # adam, or adam_bf16, adam_8bit or muon
optimizer_offload: null
param_offload: null
activation_offload: null
tiled_mlp: null
profile: false     # trace one more, untimed step, and measure where its time goes
