"""What Lightning and Accelerate save."""

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, saved, succeeds
from tests.support.models import Net, batch, loss_of, train
from tests.support.saved_job import step


class Task(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.model = Net()

    def training_step(self, batch, _):
        return loss_of(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def assert_resumes(source, model, optimizer, *options):
    succeeds("convert", source, "resume.pt", "--part", "all", *options)
    checkpoint, fresh = torch.load("resume.pt", weights_only=True), Net(1)
    stock = torch.optim.Adam(fresh.parameters())
    fresh.load_state_dict(checkpoint["model_state_dict"])
    stock.load_state_dict(checkpoint["optimizer_state_dict"])
    assert_same_tensors(step(fresh, stock)[0].state_dict(), step(model, optimizer)[0].state_dict())


def test_lightning():
    task = Task()
    saving = lightning.pytorch.callbacks.ModelCheckpoint("run/checkpoints", save_last=True, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saving], **quiet)
    trainer.fit(task, DataLoader([batch(0), batch(1)], batch_size=None))
    assert unshard.inspect("run")["step"] == 4
    assert_same_tensors(converted("run"), task.state_dict())
    assert_same_tensors(converted("run", "--like", saved("like.pt", Net(1))), task.model.state_dict())
    assert_resumes("run", task.model, trainer.optimizers[0], "--rename", r"^model\.=")


def test_accelerate():
    project = accelerate.utils.ProjectConfiguration("run", automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, _ = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    for number in range(2):
        train(model, optimizer, [number])
        accelerator.save_state()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    like = ["--like", saved("like.pt", Net(1))]
    assert_same_tensors(converted("run", *like, notice="checkpoint_1"), model.state_dict())
    assert_resumes("run", model, optimizer.optimizer, *like)
