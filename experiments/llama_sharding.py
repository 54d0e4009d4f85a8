"""Compile the fully sharded training step of Llama 3 8B for eight simulated devices, and count each one's bytes.

No weights are made or read.
"""

import jax
import numpy as np

from sneppx_jax import zoo
from sneppx_jax._core.trees import nbytes
from sneppx_jax.train import Batch, TrainConfig
from sneppx_jax.train.language import LanguageRecipe, traced_hyperparameters
from sneppx_jax.train.layout import OneRun
from sneppx_jax.train.loop import Loop
from sneppx_jax.train.run import Run

DEVICES = 8


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    config = TrainConfig(pretrained="llama3-8B", sharding="full", batch_size=DEVICES, context=2048)
    tokens = np.zeros((config.batch_size, config.context), np.int32)
    run = Run(
        make_recipe=LanguageRecipe.create(config, zoo.config_from_name("llama3", "8B")),
        hyperparameters=traced_hyperparameters(config),
        seed=0,
        batch=lambda step: Batch(tokens, tokens),
        steps=1,
        eval_every=1,
        checkpoint_every=1,
        describe=dict,
    )
    loop = Loop([run], OneRun.create(config.sharding))
    compiled = loop.compile()
    state = loop.shapes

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
