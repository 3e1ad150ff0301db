"""LightningCLI for d2r: ``python train.py fit --config configs/net.yaml --data.simulate 400``."""

import sys
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

import d2r
from d2r.pipeline.progress import bars
from d2r.training.files import FileDataModule


class Output(Callback):
    """Saves the fuser after ``fit``, and the fused boxes after ``predict``."""

    def __init__(self, path: str) -> None:
        self.path = path

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            module.fuser.save(self.path)

    def on_predict_batch_end(self, trainer: Trainer, module: LightningModule, fused: Any, *_: Any) -> None:
        if trainer.is_global_zero:
            d2r.write_detections(fused, self.path)


class Command(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="for the fuser (fit) or the fused boxes (predict)")
        parser.link_arguments("seed_everything", "data.seed", int)

    def instantiate_trainer(self, **options: Any) -> Trainer:
        trainer: Any = super().instantiate_trainer(**options)
        if out := self.config[self.subcommand].out:
            trainer.callbacks.append(Output(out))
        elif self.subcommand == "predict":
            raise d2r.InputError("predict needs --out, such as fused.json")
        return trainer


@bars(True)
def main(arguments: list[str] | None = None) -> None:
    try:
        Command(
            d2r.FusionModule,
            FileDataModule,
            args=arguments,
            seed_everything_default=0,
            auto_configure_optimizers=False,  # the method brings its own
            trainer_defaults={"max_epochs": -1, "num_sanity_val_steps": 0, "log_every_n_steps": 1},
        )
    except (d2r.InputError, FileNotFoundError) as error:
        sys.exit(f"train.py: error: {error}")


if __name__ == "__main__":
    main()
