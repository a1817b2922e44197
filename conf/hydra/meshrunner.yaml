# Not in config.yaml itself, whose overrides would win over those of a user's file.
defaults:
  - override sweeper: meshrunner
  - override launcher: meshrunner
  - override job_logging: none
  - override hydra_logging: none
