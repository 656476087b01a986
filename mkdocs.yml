site_name: fastk
site_dir: build/site
use_directory_urls: false
theme: { name: material, font: false }
hooks: [tools/site_pages.py]
markdown_extensions: [pymdownx.superfences, tables, { toc: { permalink: true } }]
validation: { anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: { show_source: false, show_root_heading: true, show_root_full_path: false, separate_signature: true, docstring_style: null, heading_level: 3 }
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
