# Generation and served loads on vLLM. See docs/vllm.md.
name: vllm
python: null           # the worker's interpreter
weights: dummy         # or real, from arch.source
eager: null            # no compilation and no CUDA graphs: false on a GPU, true on a CPU
kv_precision: null     # fp8, int8 or int4; by default that of the activations
balanced_routing: null # tokens go evenly to a mixture's experts: true with dummy weights, false with real ones
memory_share: null     # of a GPU, as gpu_memory_utilization; 0.92 unless given
chunked_prefill: true  # false prefills a fixed batch in one step
n: 1                   # sequences for each prompt, or the beam's width
beam_search: false
detokenize: false      # also turn the tokens into text, on the clock
api_server: false      # requests go to the engine as tokens; true is not measured
profile: false         # save a trace of one more, untimed batch
args: {}               # any other engine argument: engine.args.max_num_seqs=64
