site_name: torchlogit
theme:
  font: false
nav:
  - index.md
  - Guides:
      - command-line.md
      - files.md
      - tables.md
      - evaluation.md
      - predicting.md
      - estimator.md
      - penalties.md
      - inference.md
      - ordinal.md
      - conditional.md
      - fixed-effects.md
      - mixed-effects.md
      - hypotheses.md
      - validation.md
      - pytorch.md
      - scaling.md
      - coming-from.md
      - examples.md
  - Reference:
      - api.md
      - model-file.md
      - limits.md
      - performance.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  links:
    anchors: warn
