"""The fused engine: several runs of a CIFAR ResNet in each launch."""
