"""Rewriting a user's traced function. `accelerate`, `offload` and the attacks are built on this internal package.

A rewrite has three steps:

1. Trace the function to a `Program` (`tracing`, or `staging` to reuse compiled code).
2. Make a plan. `sites.walk` visits every equation, however deeply it is nested, and `dataflow` tells what is known
   about its operands. The plan maps the paths of some equations to their replacements.
3. Run the program with the plan (`evaluation`). The loops, branches and other constructs around each replacement are
   built again (`control_flow`), and everything else is left as it is.

To replace whole groups of equations, `planning` matches the `patterns` against a `graph` of the program, and runs that.
"""
