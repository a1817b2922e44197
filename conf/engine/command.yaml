# Your own script, launched and read like an engine. docs/reference.md explains each key.
name: command
argv: []          # such as '{python} train.py --tp {tp} --steps {steps}'
per: rank         # or node: it starts once a node, and makes its own ranks
python: null      # runs torchrun, and is {python}
cwd: null         # by default, the folder that you are in
patterns: {}      # such as {step_time_ms: 'took ([\d.]+) ms'}; with none, lines of JSON or Megatron's are read
json_keys: {}     # such as {step_time_s: iter_time}
runs_arch: false  # true where the script runs what `arch` and the keys describe: adds FLOP/s and a prediction
framework: unknown
