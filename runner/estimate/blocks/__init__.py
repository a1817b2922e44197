"""The cost of each kind of block, in the module of its name. `runner.estimate.block` says what each gives."""
