"""Compile the fully sharded training step of Llama 3 8B for eight simulated devices, and count each one's bytes.

No weights are made or read.
"""

import jax
import numpy as np

from sneppx_jax import zoo
from sneppx_jax.train import Batch, TrainConfig
from sneppx_jax.train.language import LanguageProgram, traced_numbers
from sneppx_jax.train.layout import Alone
from sneppx_jax.train.recipe import Job
from sneppx_jax.train.trainer import Trainer, nbytes

DEVICES = 8


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    config = TrainConfig(pretrained="llama3-8B", sharding="full", batch_size=DEVICES, context=2048)
    tokens = np.zeros((config.batch_size, config.context), np.int32)
    job = Job(
        program=LanguageProgram.create(config, zoo.config_from_name("llama3", "8B")),
        numbers=traced_numbers(config),
        seed=0,
        batch=lambda step: Batch(tokens, tokens),
        held_out=list,
        steps=1,
        eval_every=1,
        checkpoint_every=1,
        manifest=dict,
    )
    trainer = Trainer([job], Alone.create(config.sharding))
    compiled, state = trainer.compiled(), trainer.shapes

    held = dict.fromkeys(jax.devices(), 0)
    for x, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(compiled.output_shardings[0]), strict=True):
        for device, index in sharding.devices_indices_map(x.shape).items():
            held[device] += np.broadcast_to(np.zeros((), x.dtype), x.shape)[index].nbytes
    memory = compiled.memory_analysis()
    assert memory is not None
    print(f"parameters: {sum(x.size for x in jax.tree.leaves(state.model))}")
    print(f"bytes of the state: {nbytes(state)}")
    print("bytes of it on each device:", *held.values())
    print(f"bytes updated in place on each device: {memory.alias_size_in_bytes}")
    print(f"temporary bytes on each device: {memory.temp_size_in_bytes}")


if __name__ == "__main__":
    main()
