"""Hydra's other launchers, as carriers of frozen points. So every control of a command holds under them too."""
