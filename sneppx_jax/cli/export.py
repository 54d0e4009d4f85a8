"""`sneppx export`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

import sneppx_jax as sx
from sneppx_jax.cli._options import Job, bind


def export(
    folder: Annotated[Path, tyro.conf.arg(metavar="RUN")],
    out: Annotated[Path, tyro.conf.arg(metavar="OUT")],
    /,
    adapters: bool = False,
    step: int | None = None,
    pretrained: str | None = None,
) -> None:
    """Write a fine-tuning run's model for Transformers, or its adapters for PEFT.

    Args:
        folder: The run's folder.
        out: A new or empty folder.
        adapters: Write the LoRA adapters alone. Otherwise they are merged into the model, in float32.
        step: Take this checkpoint, and not the latest.
        pretrained: Where the base model is now, if it has moved.
    """
    from sneppx_jax.train.folder import RunFolder
    from sneppx_jax.train.manifest import config_of
    from sneppx_jax.train.pretrained import Base
    from sneppx_jax.zoo.saving import check_is_new

    check_is_new(out)
    description = RunFolder(folder).manifest.read()
    config = config_of(description)
    if config is None or config.pretrained is None:
        raise ValueError(f"{folder} is not a run of sneppx train --pretrained, so Transformers has no class for it")
    if adapters and not config.lora_rank:
        raise ValueError(f"{folder} trained every weight and has no adapters; leave out --adapters")
    model = sx.train.load_model(folder, pretrained=pretrained, step=step)
    if adapters:
        # The model's source is not its base if the run has a chat template of its own.
        sx.zoo.save_adapters(model, out, base=Base.of_run(description, pretrained).folder)
        print(f"Wrote adapters for PEFT to {out}.")
    else:
        sx.zoo.save(model, out)
        print(f"Wrote a model for Transformers to {out}.")


def parse(arguments: Sequence[str]) -> Job:
    return bind(export, arguments)
