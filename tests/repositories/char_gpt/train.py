import os
import sys

import numpy as np
import torch
from torch import distributed, nn

width, block, steps = 128, 64, 1000
for word in sys.argv[1:]:
    with open(word) if word.endswith(".py") else open(os.devnull) as config:
        exec(config.read() or word.removeprefix("--"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens), nn.Transformer.generate_square_subsequent_mask(block)))


distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())
data = torch.from_numpy(np.fromfile("data/train.bin", np.uint8)).long().unfold(0, block + 1, 1)
model = nn.parallel.DistributedDataParallel(Model())
optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
for _ in range(steps):
    batch = data[torch.randint(len(data), (8,))]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
if distributed.get_rank() == 0:
    os.makedirs("out", exist_ok=True)
    torch.save(model.module.state_dict(), "out/ckpt.pt")
print("RESULT", distributed.get_world_size(), losses[0], losses[-1], model.module.head.weight.sum().item())
distributed.destroy_process_group()
