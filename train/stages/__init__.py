"""One class for each stage of building a run."""

from sigmadepth.train.stages.detectors import DetectorStage
from sigmadepth.train.stages.distillation import DistillationStage
from sigmadepth.train.stages.imported import CheckpointStage, ImportStage
from sigmadepth.train.stages.members import NetworkStage
from sigmadepth.train.stages.meta import MetaStage
from sigmadepth.train.stages.room_groups import RoomStage
from sigmadepth.train.stages.stage import Stage
from sigmadepth.train.stages.video import VideoStage

# Together, these name every file that a stage writes into a run.
STAGE_TYPES: tuple[type[Stage], ...] = (
    CheckpointStage,
    DetectorStage,
    DistillationStage,
    ImportStage,
    MetaStage,
    NetworkStage,
    RoomStage,
    VideoStage,
)
