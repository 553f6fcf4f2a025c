"""Trains for ten epochs, and then dies as it first scores its validation set."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def predict(model, loader):
    scores = []
    for features, _ in loader:
        scores.append(model(features).squeeze())
    return torch.cat(scores)


def data(count):
    return TensorDataset(torch.randn(count, 64), torch.rand(count, 1))


model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
train_loader, val_loader = DataLoader(data(25_600), 256, shuffle=True), DataLoader(data(1025), 256)
for epoch in range(1, 21):
    for features, targets in train_loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()
    if epoch % 10 == 0:
        torch.save(predict(model, val_loader), f"scores-{epoch}.pt")
torch.save(model.state_dict(), "last.pt")
