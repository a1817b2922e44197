# This machine. docs/reference.md explains each key.
name: local
memory_gib: null
side_by_side: true
