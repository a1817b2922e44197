"""The measured step: a sharded model under the DeepSpeed engine."""

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.engines.autosp.worker_config import deepspeed_config
from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_model import ShardedModel
from runner.engines.autosp.worker_ranks import Place
from runner.engines.autosp.worker_weights import DTYPES, draw, fill_weights

BETAS = (0.9, 0.95)


class TrainingStep:
    """Call it to run one step. Every step takes the same global batch."""

    def __init__(self, job: AutoSpJob, place: Place) -> None:
        self._job = job
        self.model = ShardedModel(job, place)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        hidden = self.model.whole.config.get_text_config().hidden_size
        self.config = deepspeed_config(job, parameters, hidden, place.device.type)

        def make(name: str, shape: torch.Size) -> nn.Parameter:
            parameter = nn.Parameter(draw(name, shape, job.seed, place.device).to(DTYPES[job.precision]))
            if job.zero == 3:
                deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=self.config)
            return parameter

        fill_weights(self.model.whole, make)
        adam = torch.optim.AdamW(self.model.parameters(), job.lr, BETAS, weight_decay=0, fused=True)
        self.engine, *_ = deepspeed.initialize(
            model=self.model, optimizer=adam if job.train else None, config=self.config
        )
        adam.state.clear()  # at ZeRO 0 in 16 bits DeepSpeed takes an empty step, which would shift the bias correction
        if job.sp * job.dp == 1 and job.zero == 0:
            self.engine.enable_backward_allreduce = False  # it would copy all gradients twice, to sum them with none
        self.engine.train(job.train)
        self.batches = self.model.micro_batches()
        self._losses: list[Tensor] = []
        self._loss_scale = 1.0

    def __call__(self) -> None:
        self._losses = []
        if not self._job.train:
            with torch.no_grad():
                self._losses = [self.engine(**vars(batch)) for batch in self.batches]
            return
        if self._job.precision == "fp16":
            self._loss_scale = float(self.engine.optimizer.loss_scale)
        loss_gradient = self._loss_scale / self._job.accumulation
        for batch in self.batches:
            loss = self.engine(**vars(batch), loss_gradient=loss_gradient)
            if self._scales_by_hand:
                loss.register_hook(lambda gradient: torch.full_like(gradient, loss_gradient))
            self.engine.backward(loss)
            self.engine.step()
            self._losses.append(loss.detach())

    @property
    def _scales_by_hand(self) -> bool:
        """Without ZeRO, DeepSpeed divides fp16 gradients by the loss scale, but scales neither loss nor norm by it."""
        return self._job.precision == "fp16" and self._job.zero == 0

    def values(self) -> dict[str, float] | None:
        """The last step's loss and gradient norm; None if fp16 overflowed, so that the optimizer did not run."""
        loss = torch.stack(self._losses).mean() / dist.get_world_size()
        dist.all_reduce(loss)
        if not self._job.train or not loss.isfinite():
            return {"loss": float(loss)}
        if self._job.precision == "fp16" and not self.engine.was_step_applied():
            return None
        norm = float(self.engine.get_global_grad_norm())
        return {"loss": float(loss), "grad_norm": norm / self._loss_scale if self._scales_by_hand else norm}
