# `make docs` builds the manual and the API reference into site/. Any warning fails the build.
site_name: torchnorm
strict: true
use_directory_urls: false # so that the pages open from disk, without a server
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [reference/style.css]
hooks: [scripts/docs_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      # As on GitHub, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_source: false
            line_length: 80

nav:
  - index.md
  - Guides:
      - getting-started.md
      - recipes.md
      - training.md
      - simulators.md
      - fine-tuning.md
      - scale.md
      - verify.md
      - deployment.md
      - memory.md
      - robots.md
      - troubleshooting.md
  - Other libraries:
      - sb3.md
      - scripts.md
      - rsl_rl.md
      - skrl.md
      - torchrl.md
      - migration.md
      - importing.md
  - Reference:
      - api.md
      - reference/torchnorm.md
      - reference/wrappers.md
      - reference/agents.md
      - reference/training.md
      - reference/hyperparameters.md
      - reference/adapters.md
      - reference/importers.md
      - reference/results.md
      - reference/commands.md
  - Background:
      - files.md
      - benchmarks.md
      - architecture.md
