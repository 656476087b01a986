site_name: fastk
docs_dir: build/pages # Written by tools/site_pages.py.
site_dir: build/site
use_directory_urls: false
theme: { font: false }
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/site_pages.py:FencedExamples]
            docstring_style: null
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Tutorial: tutorial.md
  - Overview: index.md
  - Models: [quantization.md, schemes.md, products.md, checkpoints.md, conventions.md]
  - Images and audio: [formulas.md, filters.md, fusion.md, sums.md]
  - Number formats: formats.md
  - Other libraries: [pytorch.md, numba.md, dask.md, files.md]
  - Reference: [reference.md, arithmetic.md, kernels.md, threads.md, guarantees.md, CHANGELOG.md]
  - Performance: [performance.md, benchmarks.md]
  - Architecture: architecture.md
