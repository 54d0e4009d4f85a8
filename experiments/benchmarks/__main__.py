"""Run any benchmark with every contender limited to an instruction set.

python -m experiments.benchmarks avx2 attention [its options]
"""

import argparse
import runpy
import sys
import typing

from experiments.benchmarks import isa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("isa", choices=typing.get_args(isa.InstructionSet))
parser.add_argument("benchmark")
parser.add_argument("options", nargs=argparse.REMAINDER)
arguments = parser.parse_args()

isa.limit(arguments.isa)
isa.check_pytorch()
sys.argv = [arguments.benchmark, *arguments.options]
runpy.run_module(f"experiments.benchmarks.{arguments.benchmark}", run_name="__main__", alter_sys=True)
