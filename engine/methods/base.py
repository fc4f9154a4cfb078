"""What a method declares. It never calls the network or the optimiser, so any engine can run it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgcil.engine.errors import InputError
from fastgcil.engine.loader.batch_plan import Mixup
from fastgcil.engine.memory.policies import MemoryPolicy, NoMemory, Reservoir
from fastgcil.engine.methods.loss_buffers import FIRST_ROW, LossBuffers
from fastgcil.engine.methods.outputs import Exemplars, Outputs
from fastgcil.engine.methods.phase_end import PhaseEnd
from fastgcil.engine.methods.phase_info import MethodState, PhaseInfo
from fastgcil.engine.models.heads import Head, LinearHead
from fastgcil.engine.utils.indices import Rows

# A method may override these.
HOOKS = (
    "loss",
    "predict",
    "rows",
    "references",
    "adjust",
    "make_state",
    "make_module",
    "end_phase",
)


@dataclass(frozen=True)
class Method:
    """A continual-learning method. Subclass it as a frozen dataclass, and override what differs.

    By default a method trains on a phase's new images and the exemplars, with cross-entropy.

    Args:
        name: The method's name in tables and folders.
        memory: The policy that chooses the exemplars. By default none are kept.
        mixup: How the images of a batch are mixed, if they are.
        head: The class of the layer that turns features into logits.
        replay: The number of batches from the memory beside each batch of new images. With 0, new
            images and exemplars are shuffled together.
        stores_logits: Whether each exemplar's logits are kept, for `Outputs.stored_logits`.
        teacher: Whether each batch also passes through a frozen copy of the network as the phase
            began, for `Outputs.teacher_logits` and `Outputs.teacher_features`.
        separate_passes: Whether each replay batch passes through the network on its own, with its
            own BatchNorm statistics. Otherwise a step's batches share one pass.
    """

    name: str
    memory: MemoryPolicy = NoMemory()
    mixup: Mixup | None = None
    head: type[Head] = LinearHead
    replay: int = field(default=0, kw_only=True)
    stores_logits: bool = field(default=False, kw_only=True)
    teacher: bool = field(default=False, kw_only=True)
    separate_passes: bool = field(default=False, kw_only=True)
    predicts_logits: ClassVar[bool] = False

    def rows(self, new: Rows, kept: Rows) -> Rows | None:
        """Return the rows that a phase's epochs go through, or None to train nothing in it.

        An override may also take the training set's `labels` and the phase's `number`.

        Args:
            new: The rows of the phase's new images.
            kept: The rows of the exemplars.
        """
        return new if self.replay else np.concatenate([new, kept])

    def loss(self, outputs: Outputs) -> Tensor:
        """Return a step's loss. A GPU replays the first call, so it must depend on tensors alone.

        Args:
            outputs: The step's logits, features and targets, and what is known of the phase.
        """
        return F.cross_entropy(outputs.logits, outputs.targets)

    def predict(self, logits: Tensor, features: Tensor, exemplars: Exemplars) -> Tensor:
        """Return scores [images, classes] for test images. The best of the classes seen wins.

        An override may also take `phase`, a `PhaseInfo`. If its scores are logits, set
        `predicts_logits = True` in the class, and the report measures their calibration.

        Args:
            logits: The head's unmasked outputs, [images, classes].
            features: The backbone's outputs, [images, width].
            exemplars: The memory after the phase.
        """
        return logits

    def references(self, kept_by_phase: list[Rows]) -> list[Rows]:
        """Return groups of rows, for each of which `adjust` gets a gradient at every step.

        Args:
            kept_by_phase: For each earlier phase, the rows of the exemplars that came in it.
        """
        return []

    def adjust(self, gradient: Tensor, references: Tensor) -> Tensor:
        """Return the flat gradient that the optimiser is to use.

        It is called at every step, or in a method with `references` at the steps that have a
        group. An override may also take the flat `weights`, and `phase`, a `PhaseInfo`.

        Args:
            gradient: The flat gradient of the step's loss, [parameters].
            references: The gradient of each reference group, [groups, parameters].
        """
        return gradient

    def make_state(self, classes: int, width: int, parameters: int) -> dict[str, Tensor]:
        """Return the first values of `PhaseInfo.state`. Each run has its own, and checkpoints it.

        Args:
            classes: The number of classes.
            width: The length of a feature vector.
            parameters: The length of the flat weights and gradients.
        """
        return {}

    def make_module(self, classes: int, width: int) -> nn.Module | None:
        """Return `PhaseInfo.module`, which the loss may call and which is trained with the network.

        Args:
            classes: The number of classes.
            width: The length of a feature vector.
        """
        return None

    def end_phase(self, end: PhaseEnd) -> None:
        """Change the state, the head or the module after a phase. It runs without autograd.

        Args:
            end: The phase, its rows, and ways to get their features and gradients.
        """

    def overrides(self, hook: str) -> bool:
        """Tell whether a function differs from the default.

        Args:
            hook: The function's name, such as "loss".
        """
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Method, hook)

    @property
    def batches_per_step(self) -> int:
        """The number of batches in a step: that of new images, and the replay batches."""
        return 1 + self.replay

    @property
    def passes_per_step(self) -> int:
        """The number of passes through the network that a step's batches are divided among."""
        return self.batches_per_step if self.separate_passes else 1

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss is other than plain cross-entropy."""
        return self.overrides("loss")

    @property
    def updates_memory_each_step(self) -> bool:
        """Whether the memory is a reservoir that is offered each new image as it is served."""
        return bool(self.replay) and isinstance(self.memory, Reservoir)


def call_hook[Result](hook: Callable[..., Result], *arguments: Any, **offered: Any) -> Result:
    """Call a method's function, with those of the `offered` arguments that it names."""
    wanted = _parameter_names(getattr(hook, "__func__", hook))
    return hook(*arguments, **{name: value for name, value in offered.items() if name in wanted})


@cache
def _parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature(function).parameters)


def make_phase_info(
    method: Method,
    like: Tensor,
    head: nn.Module,
    module: nn.Module | None,
    *,
    classes: int,
    width: int,
    parameters: int,
) -> PhaseInfo:
    """Allocate a run's `PhaseInfo` on the device of `like`, with the method's first state."""
    state = method.make_state(classes, width, parameters)
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(x, Tensor) and x.dtype != torch.bfloat16
        for name, x in state.items()
    ):
        raise InputError(f"make_state of {method.name} must return a dict of tensors, not in bf16.")
    if any(x.requires_grad for x in state.values()):
        raise InputError(
            f"The state of {method.name} is never trained. Use `make_module` for that."
        )
    # Float32 follows the weights, which the tests hold in float64.
    tensors = {
        name: x.to(like.device, like.dtype if x.dtype == torch.float32 else None, copy=True)
        for name, x in state.items()
    }
    number = like.new_zeros((), dtype=torch.int64)
    seen, old, arriving = like.new_zeros(3, classes, dtype=torch.bool)
    trained, streamed = like.new_zeros(2, classes, dtype=torch.int64)
    return PhaseInfo(
        number, seen, old, arriving, trained, streamed, MethodState(tensors), head, module
    )


def make_loss_buffers(
    method: Method,
    like: Tensor,
    cursor: Tensor,
    *,
    classes: int,
    steps: int,
    images: int,
    memory_size: int,
) -> LossBuffers:
    """Allocate the buffers that this method's loss can read.

    Args:
        method: The run's method.
        like: Any tensor of the logits' dtype and on their device.
        cursor: The step's cursor.
        classes: The number of classes.
        steps: The most steps in a phase.
        images: The images in a step, replay batches included.
        memory_size: The most exemplars that the memory holds during a phase.
    """
    writes = None
    if method.stores_logits and method.updates_memory_each_step:
        writes = like.new_zeros(1 + steps, images // method.batches_per_step, dtype=torch.int64)
    return LossBuffers(
        cursor,
        logits=like.new_zeros(FIRST_ROW + memory_size * method.stores_logits, classes),
        reads=like.new_zeros(steps * method.has_own_loss, images, dtype=torch.int32),
        writes=writes,
        batches=method.batches_per_step,
        stores_logits=method.stores_logits,
        has_references=method.overrides("references"),
    )
