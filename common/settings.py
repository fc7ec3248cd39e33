"""The base class of all settings, and the runtime settings."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

type ResolvedPrecision = Literal["float32", "bfloat16"]
type Precision = Literal["auto", "float32", "bfloat16", "int8"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Runtime(Settings):
    """Execution settings, which may change when a run is resumed."""

    # "auto" is the faster of float32 and bfloat16 on this machine. "int8" is float32 with int8 linear layers in
    # the encoders. It applies to CPUs, and means "auto" on a GPU.
    precision: Precision = "auto"
    # Gradient accumulation: split each process's part of a batch into this many micro-batches.
    accumulate: PositiveInt = 1
    gradient_checkpointing: bool = False
    # True compiles every training step, and false runs it eagerly. By default, a GPU compiles the steps of long
    # stages and replays small steps as CUDA graphs.
    compile: bool | None = None
    # The number of data-loading workers. By default, one on a CPU and up to 8 for each GPU.
    workers: NonNegativeInt | None = None
    checkpoint_seconds: NonNegativeFloat = 300
    # A frozen encoder's features are cached on disk if that is faster and they fit in this many GB.
    feature_cache_gb: NonNegativeFloat = 8
    # Keep cached features and members' predictions in the finished run directory.
    keep_caches: bool = False
