site_name: oracle_adv
site_description: Find where a learned surrogate and its solver disagree, and train the gap away.

theme:
  name: material
  font: false

nav:
  - index.md
  - ideas.md
  - How to:
      - audit.md
      - cli.md
      - solvers.md
      - costly.md
      - equations.md
      - models.md
      - data.md
      - constraints.md
      - attacks.md
      - guided.md
      - metrics.md
      - training.md
      - simulator.md
      - rollouts.md
      - devices.md
      - extending.md
  - oracles.md
  - problems.md
  - limits.md
  - performance.md
  - paper.md
  - symbols.md
  - reference.md
  - contributing.md

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            docstring_options:
              returns_multiple_items: false
