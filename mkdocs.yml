site_name: heft_likelihoods
site_description: Likelihoods for galaxy clustering, cosmic shear and CMB lensing in hybrid effective field theory
use_directory_urls: false  # so that the site opens from disk

theme:
  name: material
  font: false  # no requests to a font host
  features: [content.code.copy, navigation.footer, navigation.tabs]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/data.md
      - guides/marginalisation.md
      - guides/projection.md
      - guides/blinding.md
      - guides/fitting.md
      - guides/samplers.md
      - guides/compare.md
      - guides/performance.md
      - guides/python.md
      - guides/montepython.md
      - CLASS or CAMB: guides/boltzmann.md
      - guides/extending.md
      - guides/emulator.md
      - guides/budget.md
      - guides/simulation.md
      - guides/training.md
      - guides/bispectrum.md
      - guides/mocks.md
      - guides/sbi.md
  - Reference:
      - reference/options.md
      - reference/data.md
      - Commands: reference/commands.md
      - reference/init.md
      - reference/api.md
      - reference/file-formats.md
      - reference/glossary.md
      - reference/citing.md
  - Theory:
      - theory/model.md
      - theory/projection.md
      - theory/emulator.md
      - theory/simulation.md
      - theory/bispectrum.md
      - theory/sbi.md
  - Validation:
      - validation/accuracy.md
      - validation/speed.md
      - validation/emulator.md
      - validation/projection.md
      - validation/marginalisation.md
      - validation/budget.md
      - validation/simulation.md
      - validation/mocks.md
      - validation/sbi.md
  - Development:
      - development/architecture.md
      - development/contributing.md
      - changelog.md
