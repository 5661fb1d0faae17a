site_name: darface-plugin
site_description: Face recognition training for small, blurred and badly aligned faces

theme:
  name: readthedocs

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Installation: installation.md
  - Training:
      - training.md
      - settings.md
      - data.md
      - patching.md
      - python.md
      - deformations.md
      - demo.md
      - reproduce.md
  - Published models:
      - operators.md
      - alignment.md
      - finetuning.md
      - models.md
  - Evaluation: evaluation.md
  - Troubleshooting: troubleshooting.md
  - Method: method.md
  - Results: results.md
  - Performance: performance.md
  - API reference: api.md

hooks:
  - .ci/mkdocs_hooks.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      # GitHub's anchors, so that a link to a heading works on the site and in the plain files.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^extra_repr$"]
            docstring_options:
              warnings: false
