- id: shapecheck
  name: shapecheck
  description: Check calls to attention kernels against their contracts, without running the code.
  entry: shapecheck check --force-exclude
  language: python
  types: [python]
  # One process, so that a contract declared in one file applies to the others.
  require_serial: true
- id: shapecheck-installed
  name: shapecheck
  description: The same check, by the shapecheck of the project's own environment. It installs nothing.
  entry: shapecheck check --force-exclude
  language: system
  types: [python]
  require_serial: true
