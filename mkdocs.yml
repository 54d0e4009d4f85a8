site_name: sneppx-jax
use_directory_urls: false
strict: true
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [docs/fence_examples.py]
            filters: ["!^_", "^__call__$", "!^[A-Z]$"]
            inherited_members: true
            merge_init_into_class: true
            preload_modules: [sneppx_kernels]
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
