# The machines of a hostfile, which share a file system with this one. docs/reference.md explains each key.
name: ssh
hostfile: null
command: [ssh, -o, BatchMode=yes]
memory_gib: null
