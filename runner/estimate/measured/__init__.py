"""Measured times of operators, layers and collectives, and how they take the place of analytic ones."""
