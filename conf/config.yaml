# Meshrunner adds every top-level key to this file as it reads it, from the records that declare them. `--cfg job` shows
# them, and docs/reference.md explains each. A key is null until it is given: the engine and the preset then choose.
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
