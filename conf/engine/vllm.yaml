# Generation and served loads on vLLM. See docs/vllm.md.
name: vllm
python: null           # the worker's interpreter
weights: dummy         # or real, from arch.source
eager: null            # no compilation and no CUDA graphs: false on a GPU, true on a CPU
kv_precision: null     # fp8, fp4, int8 or int4; by default the checkpoint's, or that of the activations
fp8_recipe: null       # blockwise or mxfp8; this and the next five are the checkpoint's unless given
weight_only: null      # inputs keep 16 bits
weight_bits: null      # with the scales: 4.25 makes precision=fp4 MXFP4, and 4.5 NVFP4
dequantize: null
unquantized_share: null
unquantized_experts_share: null
balanced_routing: null # tokens go evenly to a mixture's experts: true with dummy weights, false with real ones
memory_share: null     # of a GPU, as gpu_memory_utilization; 0.92 unless given
chunked_prefill: true  # false prefills a fixed batch in one step
n: 1                   # sequences for each prompt, or the beam's width
beam_search: false
detokenize: false      # also turn the tokens into text, on the clock
api_server: false      # requests go to the engine as tokens; true is not measured
profile: false         # save a trace of one more, untimed batch
args: {}               # any other engine argument: engine.args.max_num_seqs=64
