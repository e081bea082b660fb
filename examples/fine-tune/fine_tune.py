"""Checks a converted model against Keras's recorded output, and trains it for a few steps."""

import runpy
import sys

import numpy as np
import torch
from safetensors.torch import save_file

module, recording, destination = sys.argv[1:]
model = runpy.run_path(module)["load"]()

recorded = np.load(recording)
with torch.no_grad():
    found = model(torch.from_numpy(recorded["model.x"])).numpy()
np.testing.assert_allclose(found, recorded["model.y"], atol=1e-5)
print(f"matches Keras to {np.abs(found - recorded['model.y']).max():.1e}")

# A new task: name the token that follows the last one, of 13.
torch.manual_seed(0)
tokens = torch.randint(13, (256, 6))
labels = (tokens[:, -1] + 1) % 13

model.train()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
losses = []
for step in range(60):
    # The model ends in a softmax, as it did in Keras, so the loss takes its logarithm.
    loss = torch.nn.functional.nll_loss(model(tokens).log(), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 10 == 9:
        print(f"step {step + 1}: loss {losses[-1]:.3f}")

if losses[-1] > losses[0] / 2:
    sys.exit(f"the loss only went from {losses[0]:.3f} to {losses[-1]:.3f}")
save_file(model.state_dict(), destination)
