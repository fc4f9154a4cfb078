"""Several seeds as one network of grouped convolutions, with a loader that costs nothing."""

import torch
import torch.nn.functional as F
from torch import nn

from fastgcil.engine.models.resnet import ResNet


class Grouped:
    """One step of all seeds. It has no loss scale to check, which favours it a little."""

    def __init__(self, seeds, batch_size, device, compiled):
        self.body = ResNet(32)
        for module in self.body.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.cat([parameter.detach()] * seeds)))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.repeat(seeds) if buffer.ndim else buffer)
        self.body.to(device, memory_format=torch.channels_last)
        self.head = (torch.randn(seeds, 64, 100, device=device) / 8).requires_grad_()
        images = torch.randn(batch_size, 3 * seeds, 32, 32, device=device)
        self.images = images.to(torch.float16, memory_format=torch.channels_last)
        self.targets = torch.randn(seeds * batch_size, 100, device=device).softmax(1)
        parameters = [*self.body.parameters(), self.head]
        self.optimizer = torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=5e-4, fused=True)
        self.loss = torch.compile(self.loss, dynamic=False) if compiled else self.loss

    def loss(self):
        with torch.autocast(self.images.device.type, torch.float16, cache_enabled=False):
            features = self.body(self.images)
        logits = features.float().unflatten(1, (-1, 64)).transpose(0, 1) @ self.head
        return F.cross_entropy(logits.flatten(0, 1), self.targets)

    def __call__(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
