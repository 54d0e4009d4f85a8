"""Fine-tuning beside Transformers with PEFT.

python -m experiments.benchmarks.fine_tuning steps --divisor 4
python -m experiments.benchmarks avx2 fine_tuning epoch
"""

import tyro

from experiments.benchmarks.fine_tuning import memory, races, rounding

tyro.extras.subcommand_cli_from_dict(
    {
        "steps": races.steps,
        "epoch": races.epoch,
        "held-out-loss": races.held_out_loss,
        "memory": memory.memory,
        "rounding": rounding.rounding,
    }
)
