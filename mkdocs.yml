site_name: trainalgo
site_description: An object-oriented training framework on JAX, Flax and Optax
use_directory_urls: false # so that the pages also open from disk
hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*.py
  __pycache__/
extra_css: [site/style.css]
watch: [README.md, algos, data, models]

theme:
  name: material
  font: false # the system's own, so that a page fetches nothing from elsewhere
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light }

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/site/linen_fields.py"]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            heading_level: 2
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - A table: tutorials/table.md
      - Your own loop: tutorials/own-loop.md
      - Photographs: tutorials/photographs.md
      - A clip: tutorials/clip.md
      - concepts.md
      - notebooks.md
      - From Lightning or Keras: migrating.md
  - Train on your files:
      - supervised.md
      - scores.md
      - pretrained.md
      - few-labels.md
      - sequences.md
      - slots.md
      - predict.md
      - scikit-learn: scikit-learn.md
  - Write your own:
      - algorithms.md
      - steps.md
      - optimization.md
      - debugging.md
      - own-data.md
  - Run it well:
      - resume.md
      - sweeps.md
      - scale.md
      - performance.md
      - large-data.md
  - Reference:
      - scripts.md
      - data.md
      - tables.md
      - sequence-data.md
      - video-data.md
      - models.md
      - benchmarks.md
      - Upgrading: changelog.md
      - trainalgo.algos: api/algos.md
      - trainalgo.data: api/data.md
      - trainalgo.models: api/models.md
  - Contribute:
      - architecture.md
