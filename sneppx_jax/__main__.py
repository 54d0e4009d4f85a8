import sys

from sneppx_jax.cli import main

sys.exit(main())
