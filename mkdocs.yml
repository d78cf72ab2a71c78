site_name: unshard
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from a disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_", "!^(apply|undo)$"]
            docstring_section_style: list

nav:
  - index.md
  - Checkpoints: [serve.md, get-model-back.md, recipes.md, average-and-compare.md, stores.md]
  - Training: [trainer.md, resume.md, integrations.md, stream.md, evaluate.md, gradients.md, migrate.md]
  - Look up: [commands.md, python.md, reference.md, sharded-format.md, performance.md, architecture.md]
