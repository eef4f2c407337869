site_name: precision_kit
site_description: Mixed-precision and int8 training helpers for PyTorch on CUDA GPUs
use_directory_urls: false # So that site/index.html works without a server.

theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start: index.md
  - choosing.md
  - Guides:
      - mixed-precision.md
      - memory.md
      - int8.md
      - distributed.md
      - checkpoints.md
      - frameworks.md
      - migration.md
      - troubleshooting.md
  - Topics:
      - int8-export.md
      - int8-experts.md
      - int8-diffusion.md
      - int8-accuracy.md
      - performance.md
      - kernels.md
      - clipping.md
      - vision.md
      - loop-helpers.md
      - int8-format.md
      - checkpoint-format.md
      - compact-format.md
      - contributing/kernels.md
  - Reference:
      - reference/index.md
      - reference/optim.md
      - reference/clipping.md
      - reference/int8.md
      - reference/checkpoint.md
      - reference/integrations.md
      - reference/amp.md
      - reference/vision.md
      - reference/helpers.md
