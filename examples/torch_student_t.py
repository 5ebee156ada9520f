"""Train one PyTorch network under a Gaussian and a Student-t loss, on rows with outliers."""

import numpy as np
import torch

from lossmith.torch import Loss

torch.set_num_threads(1)  # quicker for so small a network
rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 4000)
y = np.sin(2 * x) + (0.2 + 0.1 * x**2) * rng.standard_t(2.5, len(x))
x, y = torch.tensor(x[:, None], dtype=torch.float32), torch.tensor(y, dtype=torch.float32)
train, test = slice(0, 2000), slice(2000, None)

scores = {}
for family in ("gaussian", "student_t"):
    torch.manual_seed(0)
    loss = Loss(family)
    network = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, loss.outputs))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(300):
        optimiser.zero_grad()
        loss(network(x[train]), y[train]).backward()
        optimiser.step()
    scores[family] = loss(network(x[test]), y[test]).item()
    print(f"{family}: held-out loss {scores[family]:.3f}")

predicted = loss.distribution(network(x[test]))
inside = (predicted.quantile(0.05) < y[test].numpy()) & (y[test].numpy() < predicted.quantile(0.95))
coverage = inside.mean()
print(f"The Student-t network's 90% intervals cover {coverage:.1%} of held-out rows.")
