site_name: onnx_aa
site_description: An ONNX interpreter that runs in your own array library
use_directory_urls: false # So that the site also opens from a folder.

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code, so no page needs a network.
  navigation_depth: 2

extra_css: [site.css]

hooks: [scripts/site_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /ops/*/*

nav:
  - Start: index.md
  - Running:
      - eager.md
      - models.md
      - onnxruntime.md
      - reference-evaluator.md
      - training.md
      - transforms.md
      - exporting.md
      - compiling.md
      - devices.md
      - errors.md
  - Studying:
      - comparing.md
      - testing.md
      - optimisers.md
      - semantics.md
      - accuracy.md
  - Reference:
      - Each operator: ops/index.md
      - Support and node cases: operators.md
      - api.md
      - API reference: reference.md
      - performance.md
      - rewrites.md
  - Extending:
      - kernels.md
      - backends.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
