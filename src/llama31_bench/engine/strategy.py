"""The Lightning strategy, for ranks that are already connected and a model that Megatron places and reduces."""

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy


class OnConnectedRanks:
    """What either engine's strategy must keep Lightning from doing."""

    _device: torch.device
    _first_step: int

    @property
    def root_device(self) -> torch.device:
        return self._device

    def take_over(self, trainer: Trainer) -> None:
        # Lightning's own resume would replay its loop's state, and can skip or repeat an evaluation.
        loop = trainer.fit_loop.epoch_loop
        for progress in (
            loop.manual_optimization.optim_step_progress,
            loop.automatic_optimization.optim_progress.optimizer.step,
        ):
            progress.total.ready = progress.total.completed = self._first_step
        # Its SIGTERM handler broadcasts, and so deadlocks when only some ranks get the signal.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None

    def teardown(self) -> None:
        """Lightning would copy the model and the optimizer to the host."""

    def _configure_launcher(self) -> None:
        """The ranks are running already."""


class MegatronStrategy(OnConnectedRanks, DDPStrategy):
    def __init__(self, device: torch.device, first_step: int = 0) -> None:
        super().__init__(cluster_environment=ConnectedRanks())
        self._device, self._first_step = device, first_step

    def setup(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.take_over(trainer)


class ConnectedRanks(LightningEnvironment):
    """Keeps Lightning from reading Slurm's variables, and so from requeueing and saving on its own."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def set_global_rank(self, rank: int) -> None:
        """It is given."""

    def teardown(self) -> None:
        """It would delete WORLD_SIZE."""
