"""The CIFAR ResNet's training step as Triton kernels, with a dimension for independent runs."""
