site_name: trainwidget
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from disk
hooks: [scripts/site_files.py]
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]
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
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Recipes:
      - recipes/fine-tune.md
      - recipes/lora.md
      - recipes/gan.md
      - recipes/csv.md
      - recipes/three-rates.md
      - recipes/overnight.md
  - Topics:
      - training.md
      - phases.md
      - dashboard.md
      - undo.md
      - diagnosis.md
      - own-loops.md
      - one-call.md
      - views.md
      - saving.md
      - long-runs.md
      - comparing.md
      - processes.md
      - notebooks.md
      - teaching.md
  - Look up:
      - reference.md
      - alternatives.md
      - speed.md
      - results.md
      - architecture.md
