"""Reads a launch script as bash would, without running anything."""
