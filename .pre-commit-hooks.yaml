- id: fxguard
  name: fxguard
  description: Check the models under [tool.fxguard] at every batch size.
  entry: fxguard check
  # Models import torch and the project's own dependencies, so this runs in the project's environment.
  language: system
  files: (\.py|(^|/)pyproject\.toml)$
  pass_filenames: false
