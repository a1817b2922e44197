"""Turns a request into one validated RunSpec, and then into a frozen point."""
