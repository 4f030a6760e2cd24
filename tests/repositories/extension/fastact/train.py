import torch
from torch import distributed

from . import _C

distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
for _ in range(40):
    x = torch.randn(32, 1)
    loss = (model(x) - x.clone().apply_(_C.target)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT", distributed.get_world_size(), losses[0], losses[-1], model.module.weight.item())
distributed.destroy_process_group()
