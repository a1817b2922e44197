"""Chooses which layout to measure next, from the runs so far."""
