"""The settings of a training run, as the user requests them. See also `resolved.py`.

The defaults here are neutral: they add nothing to plain SGD. The tuned values are in the recipe
`default`, so that changing it never changes a `*-paper` recipe.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from toughen.errors import InputError
from toughen.settings.base import (
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    Settings,
    UnitFloat,
    option,
)
from toughen.settings.data import MAX_AUDIO_SECONDS as MAX_AUDIO_SECONDS
from toughen.settings.data import DataSettings as DataSettings
from toughen.settings.data import Seed as Seed
from toughen.settings.extra_data import ExtraDataSettings
from toughen.settings.threat import ThreatSettings

Precision = Literal["auto", "float32", "bfloat16", "float16"]
Decay = Annotated[Number, Field(ge=0, lt=1)]

BUDGETS = ("epochs", "steps", "minutes")


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    """The optimizers and the exponential moving average (EMA) of the weights."""

    name: Literal["sgd", "adamw", "muon", "muon-adamw"] = option(
        "sgd", "sgd or adamw; muon and muon-adamw add Muon for ungrouped convolutions"
    )
    lr: Positive = option(0.1, "SGD's or AdamW's peak learning rate")
    momentum: Decay = option(0.9, "SGD's momentum, or AdamW's first beta")
    weight_decay: NonNegative = option(5e-4, "SGD's or AdamW's weight decay, on all its parameters")
    clip: NonNegative = option(0.0, "maximum global gradient norm; 0 disables clipping")
    muon_lr: Positive = option(0.05, "Muon's peak learning rate")
    muon_momentum: Decay = option(0.8, "Muon's Nesterov momentum")
    muon_weight_decay: NonNegative = option(0.0, "Muon's decoupled weight decay")
    averaging: Decay = option(0.0, "EMA decay of the evaluated weights; 0 disables the EMA")


@dataclass(frozen=True)
class ScheduleSettings(Settings):
    """Schedules, as functions of the completed fraction of the run."""

    shape: Literal["constant", "linear", "steps", "one-cycle"] = option(
        "constant", "learning rate schedule: constant, linear (to 0), steps or one-cycle (cosine)"
    )
    warmup: Decay = option(0.0, "fraction of the run over which the learning rate rises from 0")
    milestones: tuple[UnitFloat, ...] = option(
        (0.5, 0.75), "for steps: fractions of the run at which the learning rate is divided by 10"
    )
    momentum_dip: Decay = option(0.0, "reduction of SGD's momentum at the peak learning rate")
    eps_ramp: UnitFloat = option(
        0.0, "eps warm-up: fraction of the run over which the training eps rises from 0"
    )
    eps_delay: Decay = option(
        0.0, "fraction of the eps warm-up that trains on clean inputs, before eps begins to rise"
    )
    muon_decay_steps: NonNegativeInt = option(
        0, "after this many steps, Muon's weight decay falls as 1 / step; 0 keeps it constant"
    )


@dataclass(frozen=True)
class AugmentSettings(Settings):
    """Augmentation of training images. Other data is not augmented."""

    crop: NonNegativeInt = option(0, "images are padded by this many pixels and cropped at random")
    reflect: bool = option(False, "pad with the image's reflection rather than with black")
    flip: bool | Literal["auto"] = option(
        False, "flip half of the images horizontally; auto does so if that is known to keep labels"
    )
    affine: UnitFloat = option(0.0, "probability of rotating, scaling and shearing an image")
    color_jitter: NonNegative = option(
        0.0, "largest log-factor by which brightness, contrast and saturation change"
    )
    erase: UnitFloat = option(0.0, "probability of filling a random box with one color")
    cutmix: UnitFloat = option(0.0, "probability of pasting a box of another image and its label")
    warmup_epochs: NonNegative = option(
        0.0, "epochs over which affine, color_jitter, erase and cutmix rise from 0 to full strength"
    )
    initial_crop: PositiveInt = option(1, "largest shift in pixels at the start of that warm-up")


@dataclass(frozen=True)
class LossSettings(Settings):
    """Terms that apply to every method, in addition to its own objective."""

    label_smoothing: UnitFloat = option(0.0, "label smoothing of every method, as in PyTorch")
    clean_weight: UnitFloat = option(
        0.0, "fraction of the loss that is cross-entropy at the attack's starting point"
    )
    consistency: NonNegative = option(
        0.0, "weight of the divergence between the starting and the adversarial prediction"
    )
    divergence: Literal["js", "kl", "mse"] = option(
        "js", "for consistency: js (Jensen-Shannon), kl, or mse (of the logits)"
    )
    consistency_warmup: UnitFloat = option(
        0.4, "fraction of the run over which the consistency weight rises from 0"
    )
    teacher_weight: UnitFloat = option(
        0.0, "fraction of each target that is the EMA's prediction for the clean input"
    )
    teacher_temperature: Positive = option(1.5, "softmax temperature of that prediction")

    @property
    def teacher_pass_count(self) -> int:
        """The teacher's cost in forward passes per sample."""
        return 1 if self.teacher_weight else 0


@dataclass(frozen=True)
class ValidationSettings(Settings):
    """The validation that selects the best epoch."""

    size: PositiveInt | None = option(
        None, "samples held out of training (default: 5%, at most 1,000)"
    )
    every: PositiveInt | Literal["auto"] = option(
        1, "epochs between validations, besides the last; auto limits them to 5% of the run"
    )
    tolerance: NonNegative = option(
        0.0, "standard errors within which a later epoch replaces the best; at least one sample"
    )


@dataclass(frozen=True)
class GuardSettings(Settings):
    """The guard, which detects training failures and rolls back."""

    enabled: bool = option(False, "detect catastrophic overfitting and divergence, and roll back")
    every: PositiveInt | None = option(
        None, "steps between probes (default: 50, or 200 on a GPU; fewer in a short run)"
    )
    samples: PositiveInt = option(32, "validation samples in a probe")


@dataclass(frozen=True)
class FinalEvaluationSettings(Settings):
    """The evaluation on test samples after training."""

    attacks: str = option("fast", "attacks of the final evaluation, which follows training")
    limit: NonNegativeInt = option(
        1000, "size of the final evaluation's seeded test subset; 0 skips the evaluation"
    )


@dataclass(frozen=True)
class RuntimeSettings(Settings):
    """The device, runtime optimizations, checkpoints and logging."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N")
    precision: Precision = option(
        "auto", "precision of the model: auto, float32, bfloat16 or float16"
    )
    compile: bool | Literal["auto"] = option(
        "auto", "use torch.compile; auto does so when the run is long enough to amortize it"
    )
    capture: bool | Literal["auto"] = option(
        "auto", "on a GPU, replay the step as a CUDA graph; auto does so for built-in image models"
    )
    checkpoint_seconds: NonNegative = option(120.0, "maximum seconds between checkpoints")
    tensorboard: bool = option(False, "log each epoch for TensorBoard, in the run's directory")


@dataclass(frozen=True)
class Recipe(Settings):
    """All settings of a run. At most one of `epochs`, `steps` and `minutes` is set."""

    model: str = option(
        "auto",
        "a built-in model, timm/NAME, torchvision/NAME, hf/NAME, a save_pretrained directory, "
        "FILE.onnx, FILE.pt2 or package.module:callable",
    )
    input_size: PositiveInt | None = option(
        None,
        "side in pixels to which a timm or torchvision model resizes images "
        "(default: its native size, or less on a CPU for small images of new classes)",
    )
    epochs: PositiveInt | None = option(None, "passes over the data (default: from its size)")
    steps: PositiveInt | None = option(None, "batches to train on, instead of epochs")
    minutes: Positive | None = option(None, "time for the whole command, instead of epochs")
    batch_size: PositiveInt = option(128, "samples in a step")
    train_samples: PositiveInt | None = option(
        None, "train on a stratified subset of at most this size"
    )
    seed: Seed = option(0, "seed of every random choice")
    max_clean_drop: UnitFloat | None = option(
        None, "for fine-tuning: largest allowed fall in clean accuracy; 0.05 is 5 percentage points"
    )
    clean_drop_samples: PositiveInt | None = option(
        None, "validation samples that measure that fall (default: 10%, at most 4,000)"
    )
    # Which keys are valid depends on the name, so `toughen.methods` checks this table.
    method: dict[str, Any] = field(default_factory=lambda: {"name": "atss"})
    remedy: dict[str, dict[str, Any]] = field(default_factory=dict)  # likewise, by name
    paper_remedies: bool = option(False, "remedies default to their papers' start and cost")
    remedy_start: UnitFloat | None = option(
        None, "fraction of the run after which remedies act, unless they set their own `start`"
    )
    small_loss: NonNegative | None = option(
        None, "small-loss threshold of remedies and of small_loss_share (default: 1.7)"
    )
    data: DataSettings = field(default_factory=DataSettings)
    extra_data: ExtraDataSettings = field(default_factory=ExtraDataSettings)
    threat: ThreatSettings = field(default_factory=ThreatSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    guard: GuardSettings = field(default_factory=GuardSettings)
    closing: FinalEvaluationSettings = field(default_factory=FinalEvaluationSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        units = [unit for unit in BUDGETS if getattr(self, unit)]
        if len(units) > 1:
            raise InputError(f"both {units[0]} and {units[1]} are set; keep one of them")
        if self.loss.teacher_weight and not self.optimizer.averaging:
            raise InputError("loss.teacher_weight needs the EMA; set optimizer.averaging above 0")

    @property
    def has_budget(self) -> bool:
        """Whether `epochs`, `steps` or `minutes` is set."""
        return any(getattr(self, unit) for unit in BUDGETS)

    def count_steps_per_epoch(self, train_count: int) -> int:
        """Return the number of full batches in `train_count` samples; at least 1."""
        return max(1, train_count // self.batch_size)

    def count_steps(self, train_count: int) -> int:
        """Return the run's length on `train_count` samples, or 0 without `steps` and `epochs`."""
        return self.steps or (self.epochs or 0) * self.count_steps_per_epoch(train_count)
