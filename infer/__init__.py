"""Prediction with a run or a pretrained checkpoint."""

from sigmadepth.common.startup import pause_garbage_collector

with pause_garbage_collector():
    from sigmadepth.infer.module import PredictorModule
    from sigmadepth.infer.predictor import Predictor
    from sigmadepth.infer.result import Result

__all__ = ["Predictor", "PredictorModule", "Result"]
