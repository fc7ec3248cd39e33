"""Loading of checkpoints with the published key layout.

`ReferenceNetwork` computes each published network functionally from a dictionary with the authors' keys, and
creates each random tensor at its first use. It shares no code or table with the loader, so equal outputs
show that every tensor is loaded into the correct layer and that both networks have the same topology.
"""

import argparse
import json
import math
import re

import pytest
import torch
from torch.nn import functional as F
from typer.testing import CliRunner

from sigmadepth.cli.main import app
from sigmadepth.infer.predictor import Predictor
from sigmadepth.models.registry import build_network
from sigmadepth.models.selfsup.geometry import Motion
from sigmadepth.models.spec import NetworkSpec

pytest.importorskip("timm")

IMAGE = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
OPTIONS = {"height": 192, "width": 640, "use_stereo": False}
DECODER_WIDTHS = [16, 32, 64, 128, 256]


class ReferenceNetwork:
    def __init__(self):
        self.weights = {}
        self.generator = torch.Generator().manual_seed(0)

    def get_tensor(self, key, *shape, centre=0.0):
        if key not in self.weights:
            bound = 0.2 if len(shape) == 1 else math.sqrt(3 / math.prod(shape[1:]))
            self.weights[key] = torch.empty(shape).uniform_(
                centre - bound, centre + bound, generator=self.generator
            )
        return self.weights[key]

    def conv(self, key, x, out, kernel, *, stride=1, bias=True, depthwise=False, pad="constant"):
        groups = out if depthwise else 1
        weight = self.get_tensor(f"{key}.weight", out, x.shape[1] // groups, kernel, kernel)
        offset = self.get_tensor(f"{key}.bias", out) if bias else None
        return F.conv2d(F.pad(x, [kernel // 2] * 4, mode=pad), weight, offset, stride, groups=groups)

    def linear(self, key, x, out, *, bias=True):
        offset = self.get_tensor(f"{key}.bias", out) if bias else None
        return F.linear(x, self.get_tensor(f"{key}.weight", out, x.shape[-1]), offset)

    def get_affine_parameters(self, key, width):
        return self.get_tensor(f"{key}.weight", width, centre=1), self.get_tensor(f"{key}.bias", width)

    def batch_norm(self, key, x):
        width = x.shape[1]
        self.weights[f"{key}.num_batches_tracked"] = torch.tensor(7)
        mean = self.get_tensor(f"{key}.running_mean", width)
        variance = self.get_tensor(f"{key}.running_var", width, centre=1)
        return F.batch_norm(x, mean, variance, *self.get_affine_parameters(key, width))

    def layer_norm(self, key, x):
        return F.layer_norm(x, x.shape[-1:], *self.get_affine_parameters(key, x.shape[-1]), eps=1e-6)

    def conv_bn(self, key, x, out, kernel=1, stride=1):
        return self.batch_norm(
            f"{key}.bn", self.conv(f"{key}.conv", x, out, kernel, stride=stride, bias=False)
        )

    def apply_block(self, key, x, out):
        return F.elu(self.conv(f"{key}.conv.conv", x, out, 3, pad="reflect"))

    def compute_depth(self, key, x):
        return 1 / (0.01 + 9.99 * self.conv(f"{key}.conv", x, 1, 3, pad="reflect").sigmoid()[:, 0])

    def apply_gate(self, key, x):
        hidden = self.linear(f"{key}.fc.0", x.mean((2, 3)), x.shape[1] // 16, bias=False).relu()
        return x * self.linear(f"{key}.fc.2", hidden, x.shape[1], bias=False).sigmoid()[..., None, None]

    def add_alias(self, existing, new):
        self.weights |= {
            new + k.removeprefix(existing): v for k, v in self.weights.items() if k.startswith(existing)
        }


def upsample_nearest(x):
    return x.repeat_interleave(2, 2).repeat_interleave(2, 3)


def run_resnet18(reference, image):
    x = reference.conv("encoder.conv1", (image - 0.45) / 0.225, 64, 7, stride=2, bias=False)
    features = [reference.batch_norm("encoder.bn1", x).relu()]
    x = F.max_pool2d(features[0], 3, 2, 1)
    for layer, width in enumerate([64, 128, 256, 512], 1):
        for index in range(2):
            key = f"encoder.layer{layer}.{index}"
            stride = 1 if x.shape[1] == width else 2
            y = reference.batch_norm(
                f"{key}.bn1", reference.conv(f"{key}.conv1", x, width, 3, stride=stride, bias=False)
            )
            y = reference.batch_norm(
                f"{key}.bn2", reference.conv(f"{key}.conv2", y.relu(), width, 3, bias=False)
            )
            if stride == 2:
                x = reference.conv(f"{key}.downsample.0", x, width, 1, stride=2, bias=False)
                x = reference.batch_norm(f"{key}.downsample.1", x)
            x = (x + y).relu()
        features.append(x)
    reference.linear("encoder.fc", x.mean((2, 3)), 1000)
    return features


def run_unet(reference, features):
    x = features.pop()
    levels = []
    for step, width in enumerate(reversed(DECODER_WIDTHS)):
        x = upsample_nearest(reference.apply_block(f"decoder.{2 * step}", x, width))
        x = reference.apply_block(
            f"decoder.{2 * step + 1}", torch.cat([x, features.pop()], 1) if features else x, width
        )
        levels.append(x)
    return [reference.compute_depth(f"decoder.{number}", levels.pop()) for number in (10, 11, 12, 13)]


def run_transformer_path(reference, key, x, layers):
    _, width, height, _ = x.shape
    per_head = width // 8

    def reshape_to_map(tokens):
        return tokens.mT.unflatten(2, (height, -1))

    for index in range(layers):
        layer = f"{key}.MHCA_layers.{index}"
        tokens = (x + reference.conv(f"{key}.cpe.proj", x, width, 3, depthwise=True)).flatten(2).mT
        qkv = reference.linear(
            f"{layer}.factoratt_crpe.qkv", reference.layer_norm(f"{layer}.norm1", tokens), 3 * width
        )
        q, k, v = qkv.unflatten(2, (3, 8, per_head)).unbind(2)
        context = torch.einsum("bnhk,bnhv->bhkv", k.softmax(1), v)
        attended = torch.einsum("bnhk,bhkv->bnhv", q, context).flatten(2) / math.sqrt(per_head)
        local = [
            reference.conv(
                f"{key}.crpe.conv_list.{i}",
                reshape_to_map(heads.flatten(2)),
                heads.shape[2] * per_head,
                3 + 2 * i,
                depthwise=True,
            )
            for i, heads in enumerate([v[:, :, :2], v[:, :, 2:5], v[:, :, 5:]])
        ]
        attended = attended + q.flatten(2) * torch.cat(local, 1).flatten(2).mT
        tokens = tokens + reference.linear(f"{layer}.factoratt_crpe.proj", attended, width)
        hidden = F.gelu(
            reference.linear(f"{layer}.mlp.fc1", reference.layer_norm(f"{layer}.norm2", tokens), 4 * width)
        )
        x = reshape_to_map(tokens + reference.linear(f"{layer}.mlp.fc2", hidden, width))
        reference.add_alias(f"{key}.cpe.", f"{layer}.cpe.")
        reference.add_alias(f"{key}.crpe.", f"{layer}.crpe.")
        reference.add_alias(f"{key}.crpe.", f"{layer}.factoratt_crpe.crpe.")
    return x


def run_mpvit_small(reference, image):
    x = F.hardswish(reference.conv_bn("stem.0", image, 32, 3, stride=2))
    features = [F.hardswish(reference.conv_bn("stem.1", x, 64, 3))]
    for stage, (paths, layers, out) in enumerate([(2, 1, 128), (3, 3, 216), (3, 6, 288), (3, 3, 288)]):
        x = features[-1]
        links = []
        key = f"mhca_stages.{stage}"
        width = x.shape[1]
        for path in range(paths):
            link = f"patch_embed_stages.{stage}.patch_embeds.{path}.patch_conv"
            x = reference.conv(
                f"{link}.dwconv", x, width, 3, stride=2 if path == 0 else 1, bias=False, depthwise=True
            )
            x = F.hardswish(
                reference.batch_norm(f"{link}.bn", reference.conv(f"{link}.pwconv", x, width, 1, bias=False))
            )
            links.append(x)
        y = F.hardswish(reference.conv_bn(f"{key}.InvRes.conv1", links[0], width))
        y = reference.batch_norm(
            f"{key}.InvRes.norm",
            reference.conv(f"{key}.InvRes.dwconv", y, width, 3, bias=False, depthwise=True),
        )
        branches = [links[0] + reference.conv_bn(f"{key}.InvRes.conv2", F.hardswish(y), width)]
        branches += [
            run_transformer_path(reference, f"{key}.mhca_blks.{i}", link, layers)
            for i, link in enumerate(links)
        ]
        features.append(F.hardswish(reference.conv_bn(f"{key}.aggregate", torch.cat(branches, 1), out)))
    return features


def run_nested_decoder(reference, features):
    grid = {(0, 0): features[0]}
    for i, width in enumerate([64, 128, 256, 512], 1):
        grid[i, 0] = reference.conv(
            f"convs.f{i}.conv_se", reference.apply_gate(f"convs.f{i}.ca", features[i]), width, 3
        ).relu()
    for i, j in [(0, 1), (1, 1), (2, 1), (3, 1), (0, 2), (1, 2), (2, 2), (0, 3), (1, 3), (0, 4)]:
        below = f"convs.X_{i + 1}{j - 1}"
        node = f"convs.X_{i}{j}"
        width = DECODER_WIDTHS[i + 1]
        x = upsample_nearest(
            reference.apply_block(f"{below}_Conv_0", grid[i + 1, j - 1], grid[i + 1, j - 1].shape[1] // 2)
        )
        x = torch.cat([x, *(grid[i, earlier] for earlier in range(j))], 1)
        if i + j == 4:
            grid[i, j] = reference.conv(
                f"{node}_attention.conv_se", reference.apply_gate(f"{node}_attention", x), width, 1
            ).relu()
        else:
            x = reference.conv(f"{node}_downsample.conv", x, 2 * width, 1, bias=False) if j > 1 else x
            grid[i, j] = reference.apply_block(f"{below}_Conv_1", x, width)
    top = [
        reference.apply_block(f"convs.X_0{j}_Conv_0", grid[0, j], grid[0, j].shape[1] // 2) for j in range(5)
    ]
    levels = [
        reference.apply_block("convs.X_04_Conv_1", upsample_nearest(top[4]), 16),
        grid[0, 4],
        grid[1, 3],
        grid[2, 2],
    ]
    depths = [reference.compute_depth(f"convs.dispconv{scale}", level) for scale, level in enumerate(levels)]
    for number, name in enumerate(sorted({key.split(".")[1] for key in reference.weights})):
        reference.add_alias(f"convs.{name}.", f"decoder.{number}.")
    return depths


def run_reference(encode, decode):
    encoder = ReferenceNetwork()
    decoder = ReferenceNetwork()
    depths = decode(decoder, encode(encoder, IMAGE))
    return encoder.weights, decoder.weights, depths


@pytest.fixture(scope="module")
def monodepth2():
    return run_reference(run_resnet18, run_unet)


@pytest.fixture(scope="module")
def monovit():
    return run_reference(run_mpvit_small, run_nested_decoder)


def save_checkpoint(directory, encoder, decoder, **options):
    torch.save(encoder | OPTIONS, directory / "encoder.pth", **options)
    torch.save(decoder, directory / "depth.pth", **options)
    return directory


def create_spec(family, checkpoint):
    return NetworkSpec(family=family, backbone="published", checkpoint=checkpoint, relative=True)


def assert_predicts(family, checkpoint, expected):
    network = build_network(create_spec(family, checkpoint)).eval()
    with torch.no_grad():
        estimates = network.decode(network.encoder(IMAGE))
    for estimate, depth in zip(estimates, expected, strict=True):
        assert depth.std() > 0.01 * depth.mean()
        torch.testing.assert_close(estimate.depth, depth, rtol=2e-4, atol=0)


def test_monodepth2_loads_legacy_file_format(monodepth2, tmp_path):
    encoder, decoder, depths = monodepth2
    encoder = {key: value for key, value in encoder.items() if "num_batches" not in key}
    save_checkpoint(tmp_path, encoder, decoder, _use_new_zipfile_serialization=False)
    assert_predicts("monodepth2", tmp_path, depths)


def test_checkpoint_converts_to_run_without_training(monodepth2, tmp_path):
    encoder, decoder, depths = monodepth2
    network = {"checkpoint": str(save_checkpoint(tmp_path, encoder, decoder)), "size": [64, 96]}
    (tmp_path / "config.yaml").write_text(json.dumps({"base": {"network": network}}))
    arguments = ["train-video", "--config", tmp_path / "config.yaml", "--out", tmp_path / "run"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    (tmp_path / "encoder.pth").unlink()
    predictor = Predictor.from_pretrained(tmp_path / "run", "cpu")
    assert predictor.is_relative
    torch.testing.assert_close(predictor.model(IMAGE)[0], depths[0], rtol=2e-4, atol=0)


def test_monovit_loads_directory_from_file_path(monovit, tmp_path):
    encoder, decoder, depths = monovit
    assert_predicts("monovit", save_checkpoint(tmp_path, encoder, decoder) / "encoder.pth", depths)


def test_monovit_loads_single_file(monovit, tmp_path):
    encoder, decoder, depths = monovit
    combined = {f"module.encoder.{k}": v for k, v in encoder.items()} | {
        f"module.decoder.{k}": v for k, v in decoder.items()
    }
    torch.save(combined | OPTIONS, tmp_path / "depth.pth")
    assert_predicts("monovit", tmp_path, depths)


def test_mpvit_imagenet_file_loads_encoder(monovit, tmp_path):
    reference = ReferenceNetwork()
    reference.weights = dict(monovit[0])
    deepest = run_mpvit_small(reference, IMAGE)[-1]
    reference.linear("cls_head.cls", deepest.mean((2, 3)), 1000)
    torch.save({"model": reference.weights}, tmp_path / "mpvit_small.pth")
    network = build_network(create_spec("monovit", tmp_path / "mpvit_small.pth")).eval()
    with torch.no_grad():
        torch.testing.assert_close(network.encoder(IMAGE)[-1], deepest, rtol=1e-3, atol=1e-3)


def test_pose_network_loads_from_checkpoint_directory(tmp_path):
    from sigmadepth.models.selfsup.pose import PoseNet

    frames = torch.stack([IMAGE, IMAGE.roll(3, -1), IMAGE.flip(-2)], 1)
    encoder = ReferenceNetwork()
    head = ReferenceNetwork()
    x = run_resnet18(encoder, torch.cat([frames[:, [0, 1]], frames[:, [1, 2]]]).flatten(1, 2))[-1]
    for layer, kernel in enumerate([1, 3, 3]):
        x = head.conv(f"net.{layer}", x, 256, kernel).relu()
    first, second = (0.01 * head.conv("net.3", x, 12, 1).mean((2, 3))[:, :6]).chunk(2)
    torch.save(encoder.weights, tmp_path / "pose_encoder.pth")
    torch.save(head.weights, tmp_path / "pose.pth")

    with torch.no_grad():
        motions = PoseNet(create_spec("monodepth2", tmp_path)).eval()(frames)
    torch.testing.assert_close(motions, (Motion.from_vector(first).inverse(), Motion.from_vector(second)))


def get_build_error(family, checkpoint):
    with torch.device("meta"), pytest.raises(ValueError) as error:
        build_network(create_spec(family, checkpoint))
    return str(error.value)


def test_missing_unexpected_and_mismatched_keys_are_reported(monodepth2, tmp_path):
    encoder = dict(monodepth2[0])
    encoder["encoder.layer1.2.conv1.weight"] = encoder.pop("encoder.layer1.1.conv1.weight")
    encoder["encoder.bn1.bias"] = torch.zeros(3)
    assert get_build_error("monodepth2", save_checkpoint(tmp_path, encoder, {})) == (
        f"checkpoint {tmp_path / 'encoder.pth'} does not fit this network. "
        "missing: encoder.layer1.1.conv1.weight; wrong shape: encoder.bn1.bias is [3], not [64]; "
        "unexpected: encoder.layer1.2.conv1.weight"
    )


def test_checkpoint_of_other_family_is_rejected(monodepth2, tmp_path):
    message = get_build_error("monovit", save_checkpoint(tmp_path, {}, monodepth2[1]))
    assert re.search(r"depth\.pth does not fit .* missing: convs\.f1\..* and \d+ more", message)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "no such file"),
        (lambda file: file.write_text("<html>Not found</html>"), "damaged"),
        (lambda file: file.touch(), "damaged"),
        (lambda file: torch.save({"options": argparse.Namespace()}, file), "plain weights"),
        (lambda file: torch.save([torch.zeros(1)], file), "expected a state dict, but got a list"),
    ],
)
def test_unreadable_files_are_reported(write, message, tmp_path):
    write(tmp_path / "encoder.pth")
    assert re.search(rf"encoder\.pth: .*{message}", get_build_error("monodepth2", tmp_path))


@pytest.mark.parametrize("family", ["monodepth2", "monovit"])
def test_stored_network_builds_without_checkpoint(family, tmp_path):
    assert "gone: no such file" in get_build_error(family, tmp_path / "gone")
    with torch.device("meta"):
        build_network(create_spec(family, tmp_path / "gone"), architecture={})
