# Preview the manual with `mkdocs serve`. `mkdocs build --strict` fails on a broken link.
site_name: Stoker
site_description: A PyTorch Lightning + Hydra starter with a fast data loader.

theme:
  name: material
  # With the system's fonts, the site loads nothing from another server.
  font: false
  palette:
    primary: deep orange
    accent: deep orange
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

nav:
  - Home: index.md
  - Install: install.md
  - Guides:
      - guides/images.md
      - guides/text.md
      - guides/imbalanced.md
      - guides/speed-up.md
      - guides/slow-loader.md
      - guides/custom.md
      - guides/predict.md
  - Task recipes:
      - recipes/segmentation.md
      - recipes/detection.md
      - recipes/contrastive.md
      - recipes/tagging.md
      - recipes/language.md
      - recipes/chat.md
  - Reference:
      - reference/data.md
      - reference/images.md
      - reference/text.md
      - reference/annotations.md
      - reference/transforms.md
      - reference/loader.md
      - reference/training.md
      - reference/runs.md
      - reference/fields.md
      - reference/errors.md
      - api.md
  - Background:
      - benchmarks.md
      - architecture.md

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      # Splitting at dots and equals signs lets "num_workers" find `loader.num_workers=2`.
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
