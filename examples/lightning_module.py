"""A LightningModule with two optimizers, resumed with a larger code.

python examples/lightning_module.py [FOLDER_OR_URL]
"""

import sys
import tempfile
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import resilient_optim as ro
from resilient_optim.integrations.lightning import ResilientStrategy, load_from_checkpoint


class Autoencoder(LightningModule):
    def __init__(self, code: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.encoder, self.decoder = nn.Linear(64, code), nn.Linear(code, 64)

    def configure_optimizers(self) -> list[Optimizer]:
        return [ro.Adam8bit(self.encoder, lr=1e-2), ro.Lion(self.decoder, lr=3e-3)]

    def training_step(self, batch: Tensor) -> None:
        self.manual_backward(nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch))
        optimizers: Any = self.optimizers()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train(folder: str, code: int, epochs: int, resume: str | None = None) -> str:
    saver = ModelCheckpoint(folder)
    trainer = Trainer(
        strategy=ResilientStrategy(migrate=True),
        devices=1,
        max_epochs=epochs,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data: Any = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    trainer.fit(Autoencoder(code), DataLoader(data, batch_size=32), ckpt_path=resume)
    return saver.best_model_path


def main(folder: str) -> None:
    first = train(folder, code=32, epochs=2)
    second = train(folder, code=48, epochs=4, resume=first)
    module = load_from_checkpoint(Autoencoder, second)
    print(f"The last checkpoint has a code of {module.hparams['code']}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
