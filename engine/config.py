"""The settings of training. The defaults are the paper's experiment.

The command line needs them before it has parsed its flags, so this imports neither NumPy nor torch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real

from fastgcil.engine.augmentation import (
    Augment,
    Normalization,
    as_augment,
    as_normalization,
    require_sizes,
)
from fastgcil.engine.errors import InputError, require_amount, require_choice, require_whole

PHASES = 20
PHASE_SIZE = 1000

PRECISIONS = ("mixed", "fp32", "bf16", "fp16")
ENGINES = ("auto", "torch", "fused")
MODELS = ("resnet", "resnet18", "slim-resnet18")
TIMM = "timm:"  # A model's name with this prefix is that of a pretrained model of timm's.
DEFAULT_RATES = {"sgd": 0.1, "adamw": 0.001}  # SGD's is the paper's, and AdamW's is PyTorch's.
OPTIMIZERS = tuple(DEFAULT_RATES)
LR_SCHEDULES = ("milestones", "cosine")

# A model is a name, or a function from the number of classes to an nn.Module.
Model = str | Callable[[int], object]


class _DefaultRate(float):
    """A learning rate that was not given, and so follows the optimiser when a grid varies that."""


@dataclass(frozen=True)
class Training:
    """How each phase is trained. The defaults are those of the paper.

    Args:
        epochs: The number of passes over a phase's images. With 0, nothing is trained.
        batch_size: The images in a batch. A method's replay batches have this size too.
        learning_rate: The learning rate at the start of each phase. By default it is 0.1 for SGD,
            and 0.001 for AdamW.
        momentum: SGD's momentum, or AdamW's first beta. Its second is 0.999.
        weight_decay: The weight decay of every parameter.
        depth: The depth of the model "resnet": 6n + 2, such as 20, 32 or 56.
        model: "resnet", "resnet18", "slim-resnet18", "timm:NAME" for a pretrained backbone, or a
            function from the number of classes to an `nn.Module` with `features` and a `head`.
        rate_drops: Whether the rate falls during a phase. If not, it is constant.
        masked: Whether the classes not yet seen are left out of the loss and the prediction.
        optimizer: "sgd" or "adamw". It starts afresh in each phase.
        lr_schedule: "milestones", or "cosine" for a rate that falls to 0 over each phase.
        lr_milestones: The shares of a phase after which the rate is multiplied by `lr_decay`.
        lr_decay: The factor on the rate at each milestone.
        first_epochs: The number of epochs in the first phase. By default it is `epochs`.
        backbone_learning_rate: The backbone's own rate, which follows the same schedule. With 0,
            the backbone and its BatchNorm statistics are frozen.
        augment: An `Augment`. True is a random padded crop and a random flip, and False is none.
        image_size: The side of the images that the model sees. By default it is the store's, or
            a timm model's own.
        resize: The length of an image's shorter side before its centre is cropped to `image_size`,
            as for `Loader`.
        normalization: "imagenet", or a pair (mean, std) of three numbers each, on a scale of 0 to
            1. The default is the training set's own, or a timm model's.
    """

    epochs: int = 100
    batch_size: int = 128
    learning_rate: float = _DefaultRate(DEFAULT_RATES["sgd"])
    momentum: float = 0.9
    weight_decay: float = 5e-4
    depth: int = 32
    model: Model = "resnet"
    rate_drops: bool = True
    masked: bool = True
    optimizer: str = field(default="sgd", kw_only=True)
    lr_schedule: str = field(default="milestones", kw_only=True)
    lr_milestones: Sequence[float] = field(default=(0.6, 0.8), kw_only=True)
    lr_decay: float = field(default=0.1, kw_only=True)
    first_epochs: int | None = field(default=None, kw_only=True)
    backbone_learning_rate: float | None = field(default=None, kw_only=True)
    augment: bool | Augment = field(default=True, kw_only=True)
    image_size: int | None = field(default=None, kw_only=True)
    resize: int | None = field(default=None, kw_only=True)
    normalization: Normalization = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_whole("epochs", self.epochs, 0)
        if self.first_epochs is not None:
            require_whole("first_epochs", self.first_epochs, 0)
        require_whole("batch_size", self.batch_size, 2, 65_536)
        require_whole("depth", self.depth, 8, 1202)
        for name in ("learning_rate", "momentum", "weight_decay", "lr_decay"):
            require_amount(name, getattr(self, name))
        if (self.depth - 2) % 6:
            raise InputError(f"depth must be 6n + 2, such as 20, 32 or 56, not {self.depth}.")
        require_model(self.model)
        for name in ("rate_drops", "masked"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        self._check_optimizer()
        self._check_schedule()
        require_sizes("image_size", self.image_size, self.resize)
        object.__setattr__(self, "augment", as_augment(self.augment))
        object.__setattr__(self, "normalization", as_normalization(self.normalization))

    def image_shape(self, stored: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width of the images that the model sees.

        Args:
            stored: The shape of the training store.
        """
        return stored if self.image_size is None else (int(self.image_size), int(self.image_size))

    def epochs_of(self, phase: int) -> int:
        """Return the number of epochs in a phase.

        Args:
            phase: The phase's number, counting from 1.
        """
        return self.first_epochs if phase == 1 and self.first_epochs is not None else self.epochs

    @property
    def freezes_backbone(self) -> bool:
        """Whether the backbone never changes, since its rate is 0 or no phase has an epoch."""
        return self.backbone_learning_rate == 0 or not (self.epochs or self.first_epochs)

    def _check_optimizer(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZERS)
        if isinstance(self.learning_rate, _DefaultRate):
            object.__setattr__(self, "learning_rate", _DefaultRate(DEFAULT_RATES[self.optimizer]))
        if self.optimizer == "adamw" and self.momentum >= 1:
            raise InputError(f"With AdamW, momentum must be below 1, not {self.momentum}.")
        if self.backbone_learning_rate is not None:
            require_amount("backbone_learning_rate", self.backbone_learning_rate)
            if self.backbone_learning_rate and not self.learning_rate:
                raise InputError("With a backbone_learning_rate, learning_rate must be above 0.")

    def _check_schedule(self) -> None:
        require_choice("lr_schedule", self.lr_schedule, LR_SCHEDULES)
        given = self.lr_milestones
        shares = tuple(given) if isinstance(given, Iterable) else (given,)
        if not all(isinstance(share, Real) and 0 < share < 1 for share in shares):
            raise InputError(
                f"lr_milestones must be shares of a phase between 0 and 1, not {given!r}. For "
                "epochs 80 and 120 of 160, give 0.5 and 0.75."
            )
        object.__setattr__(self, "lr_milestones", tuple(sorted(map(float, shares))))
        usual = (self.lr_milestones, self.lr_decay) == (Training.lr_milestones, Training.lr_decay)
        if self.lr_schedule == "cosine" and not usual:
            raise InputError("lr_milestones and lr_decay have no effect on a cosine schedule.")
        if not self.rate_drops and (self.lr_schedule == "cosine" or not usual):
            raise InputError("Without rate_drops the rate is constant, so it can have no schedule.")


def require_model(model: Model) -> None:
    """Refuse anything but a built-in model's name or a function that builds a model."""
    if isinstance(model, str):
        if not model.startswith(TIMM):
            others = ", timm:NAME, or your own: a function, or FILE.py:NAME on the command line"
            require_choice("model", model, MODELS, others)
    elif not callable(model) or hasattr(type(model), "state_dict"):
        raise InputError(
            "model must be a function or class that builds the module from the number of "
            "classes, so that each seed has weights of its own."
        )
