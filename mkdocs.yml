site_name: ppg_mpi
site_dir: build/site
strict: true
use_directory_urls: false  # The links then also work when the site is opened from disk.
exclude_docs: curves/
extra_css:
  - site.css
hooks:
  - scripts/site_pages.py

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# Under `strict`, each of these warnings fails the build.
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Get started:
      - Overview: index.md
      - install.md
      - Tutorial: tutorial.md
  - Guides:
      - environments.md
      - defaults.md
      - simulators.md
      - robots.md
      - mimic.md
      - self-play.md
      - many-tasks.md
      - demonstrations.md
      - health.md
      - resuming.md
      - evaluation.md
      - plots.md
      - sweeps.md
      - tuning.md
      - extending.md
      - python.md
      - clusters.md
      - gpu.md
      - other-libraries.md
      - from-openai.md
  - Reference:
      - settings.md
      - reference.md
      - training.md
      - runs.md
      - kernel.md
      - solver.md
      - vtrace.md
  - Results:
      - results.md
      - benchmarks.md
  - Project:
      - changelog.md
      - contributing.md
      - architecture.md
      - checks.md
