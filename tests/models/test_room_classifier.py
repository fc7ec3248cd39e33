from pathlib import Path

import torch

from sigmadepth.models.room_classifier import RoomClassifier


def test_places365_input_is_not_cropped(places365):
    classifier = RoomClassifier.from_places365(Path(places365["model"]), Path(places365["classes"])).eval()
    model_inputs = []
    classifier.model.register_forward_pre_hook(lambda _, inputs: model_inputs.append(inputs[0]))
    image = torch.zeros(1, 3, 256, 256)
    image[..., 0, 0] = 1
    classifier(image)
    assert (
        model_inputs[0].shape == image.shape
        and (model_inputs[0][..., 0, 0] > model_inputs[0][..., 1, 1]).all()
    )
