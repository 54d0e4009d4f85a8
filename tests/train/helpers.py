import json

from sneppx_jax.cli import main
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.language import Jobs
from sneppx_jax.train.layout import Alone
from sneppx_jax.train.trainer import Trainer, state_shapes

TINY = (  # noqa: SIM905
    "--steps 6 --checkpoint-every 2 --eval-every 4 --batch-size 4 --context 16 --warmup-steps 0 --lr 0.02 "
    "--model.width 16 --model.num-layers 1 --model.dropout 0.1 --model.ser.noise-std 0.1"
).split()


def records(run):
    """Of a config or a folder."""
    return [json.loads(line) for line in (getattr(run, "out", run) / "metrics.jsonl").read_text().splitlines() if line]


def losses(run):
    return [record["loss"] for record in records(run)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(config, step):
    """A checkpoint's whole state, on one device."""
    return RunFolder(config.out).checkpoints.restore(step, state_shapes(Jobs().create(config), Alone.create(None)))


def started(config):
    trainer = Trainer([Jobs().create(config)], Alone.create(config.sharding))
    trainer.start([None])
    return trainer


def refused(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line
