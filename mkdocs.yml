site_name: oracle_adv
site_description: Find where a learned surrogate and its solver disagree, and train the gap away.

theme:
  name: material
  font: false

nav:
  - index.md
  - Worked examples:
      - fields.md
      - pytorch.md
      - simulator.md
      - rollouts.md
      - paper.md
  - ideas.md
  - limits.md
  - Bring your own:
      - solvers.md
      - costly.md
      - equations.md
      - models.md
      - data.md
  - Each part in depth:
      - audit.md
      - constraints.md
      - training.md
      - attacks.md
      - guided.md
      - metrics.md
      - cli.md
      - devices.md
      - extending.md
  - Benchmarks:
      - performance.md
      - oracles.md
      - problems.md
  - Reference:
      - reference.md
      - symbols.md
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
