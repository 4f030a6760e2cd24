import hydra
import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.line, self.learning_rate, self.losses = torch.nn.Linear(4, 1), learning_rate, []

    def training_step(self, batch):
        loss = (self.line(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val/mae", (self.line(batch) - batch.sum(1, keepdim=True)).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)


@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(config):
    model, trainer = Regression(config.model.lr), hydra.utils.instantiate(config.trainer)
    trainer.fit(model, *(torch.utils.data.DataLoader(torch.randn(256, 4), batch_size=16) for _ in range(2)))
    print("RESULT", trainer.world_size, model.losses[0], model.losses[-1], model.line.weight.sum().item())


if __name__ == "__main__":
    main()
