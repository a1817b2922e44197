"""Searches for the meshes and layouts of the calls of an RLHF iteration."""
