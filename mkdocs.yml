site_name: sneppx-jax
site_description: Fast, functional machine learning on JAX, Flax and Optax
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
extra_css: [style.css]

theme:
  font: false # The site fetches nothing from other hosts.
  icon:
    logo: lucide/zap
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/moon, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/sun, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            annotations_path: source
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            extensions: [dataclasses, docs/docstrings.py]
            filters: ["!^_", "^__call__$", "!^[A-Z]$", "!^tree_(un)?flatten"]
            group_by_category: false
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            preload_modules: [sneppx_kernels]
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - How to:
      - how-to/speed-up.md
      - how-to/train.md
      - how-to/fine-tune.md
      - how-to/sweep.md
      - how-to/gpu.md
      - how-to/solve-and-rank.md
      - how-to/npu.md
  - Topics:
      - Your own model:
          - accelerate.md
          - recipes.md
          - private-training.md
      - Training:
          - training.md
          - data.md
          - sweeps.md
          - fine-tuning.md
          - evaluation.md
      - Language models:
          - zoo.md
          - quantization.md
          - generation.md
      - Devices:
          - accelerators.md
          - distributed.md
      - SNEPPX:
          - models.md
          - robustness.md
          - npe.md
          - memory.md
      - Arrays:
          - ops.md
          - foundations.md
          - graph.md
      - Sparse matrices:
          - sparse.md
          - sparse-solvers.md
          - sparse-graphs.md
          - sparse-files.md
      - Photonics:
          - photonic.md
          - photonic-models.md
      - Coming from:
          - SNEPPX: from-sneppx.md
          - GPU SpMV: from-gpu-spmv.md
          - Q.ANT: from-qant.md
          - Cactus: from-cactus.md
          - SushiAI: from-sushiai.md
  - Reference:
      - reference.md
      - sx.accelerate: reference/accelerate.md
      - sx.arc: reference/arc.md
      - sx.autodiff: reference/autodiff.md
      - sx.data: reference/data.md
      - sx.devices: reference/devices.md
      - sx.fm: reference/fm.md
      - sx.graph: reference/graph.md
      - sx.hss: reference/hss.md
      - sx.layers: reference/layers.md
      - sx.lm: reference/lm.md
      - sx.model: reference/model.md
      - sx.npe: reference/npe.md
      - sx.ops: reference/ops.md
      - sx.optim: reference/optim.md
      - sx.parallel: reference/parallel.md
      - sx.photonic: reference/photonic.md
      - sx.quant: reference/quant.md
      - sx.ser: reference/ser.md
      - sx.sparse: reference/sparse.md
      - sx.tensor: reference/tensor.md
      - sx.train: reference/train.md
      - sx.zoo: reference/zoo.md
  - benchmarks.md
  - Internals:
      - architecture.md
      - kernels.md
