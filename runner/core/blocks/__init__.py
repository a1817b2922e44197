"""The kinds of block, one in each module. `runner.core.block` says what a kind declares."""
