"""DeepSpeed's own multimodal wrapper and fusion adapters, on the skeleton that its benchmark times.

The skeleton follows benchmarks/autosp/bench_multimodal_sp.py in DeepSpeed's repository: attention is the identity,
and a layer is one square matrix.
"""

import torch
import torch.distributed as dist
from deepspeed.sequence.auto_sp import auto_wrap_model_for_sp
from deepspeed.sequence.autosp_fusion import InternVLFusionAdapter, Qwen2VLFusionAdapter
from torch import Tensor, nn

from runner.engines.autosp.worker_job import StockJob
from runner.engines.autosp.worker_ranks import Place
from runner.engines.autosp.worker_weights import DTYPES

TEXT, IMAGE, IMAGE_START, IMAGE_END = range(4)
"""Token ids."""


# The wrapper finds attention by these class names.
class InternVisionAttention(nn.Identity):
    pass


class Qwen2VLVisionAttention(nn.Identity):
    pass


class StockStep:
    """Call it for one forward pass. The visual tokens replace placeholders among the `seq_len` tokens."""

    def __init__(self, job: StockJob, place: Place) -> None:
        group = place.group or dist.new_subgroups(1)[0]  # at sp=1 the other ranks are replicas
        self.token_ids = torch.full((job.micro_batch, job.seq_len), TEXT, device=place.device)
        image = torch.tensor([IMAGE_START, *[IMAGE] * job.visual_tokens, IMAGE_END])
        self.token_ids[:, : len(image)] = image
        attention: type[nn.Identity]
        if job.family == "internvl":
            attention, self.fusion = InternVisionAttention, InternVLFusionAdapter(nn.Identity(), group, IMAGE)
        else:
            attention = Qwen2VLVisionAttention
            self.fusion = Qwen2VLFusionAdapter(nn.Identity(), group, IMAGE_START, IMAGE_END)

        torch.manual_seed(job.seed)
        like = {"device": place.device, "dtype": DTYPES[job.precision]}
        linears = [nn.Linear(job.hidden, job.hidden, bias=False, **like) for _ in range(2 * job.layers)]
        tower = nn.Sequential(*(nn.Sequential(attention(), linear) for linear in linears[: job.layers]))
        self.tower = auto_wrap_model_for_sp(tower, group)
        self.decoder = nn.Sequential(*linears[job.layers :])
        self.text = torch.randn(job.micro_batch, job.seq_len, job.hidden, **like)
        patches = torch.randn(job.micro_batch, job.visual_tokens, job.hidden, **like)
        self.patches = patches.chunk(place.sp, 1)[place.sp_rank].clone()

    @torch.no_grad()
    def __call__(self) -> Tensor:
        return self.decoder(self.fusion(self.tower(self.patches), self.text, self.token_ids))
