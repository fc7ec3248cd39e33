import json
import shutil
import signal
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sigmadepth.cli import main
from sigmadepth.cli.predict import predict
from sigmadepth.common.errors import InputError
from sigmadepth.data.formats.video import Video, write_video
from sigmadepth.data.formats.video_frames import count_frames, read_frame
from sigmadepth.infer.files import videos

av = pytest.importorskip("av")

TRAINED_RUN = Path(__file__).parents[2] / "fixtures/f111cb5_trained/run"


def write_clip(
    path, frames, *, codec="png", pixels="rgb24", configure_stream=None, ticks=None, rate=5, options=None
):
    """Write a video. `ticks` are in units of 1 / `rate`, and an edit list hides negative ones."""
    options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else options
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixels
        if configure_stream:
            configure_stream(stream)
        for time, image in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_pixels(path):
    return [frame.pixels for frame in Video(Path(path))]


H264 = {"codec": "libx264", "pixels": "yuv420p"}


@pytest.fixture
def frames():
    """The left half stays at 2.8 m, while the right half recedes from 1 m."""
    pixels = np.full((10, 24, 32, 3), 51, np.uint8)
    pixels[..., 16:, 0] = 25 * np.arange(10)[:, None, None]
    return pixels


def test_video_writes_stacks_and_preview_with_fixed_colour_range(tmp_path, invoke, stub_predictor, frames):
    video = write_clip(tmp_path / "walk.mov", frames)
    assert invoke(predict, video, "--model", "run", "--out", "out", "--every", 3, "--png").exit_code == 0
    np.testing.assert_allclose(np.load("out/walk_depth.npy"), 1 + frames[::3, ..., 0] / 255 * 9, rtol=1e-6)
    assert json.loads(Path("out/walk_info.json").read_text())["frames"] == 4
    assert len(list(Path("out/walk_frames").glob("*_depth.png"))) == 4
    preview = np.array(decode_pixels("out/walk_preview.mp4"), int)
    static = preview[:, 200, 700]
    receding = preview[:, 200, 1000]
    assert len(preview) == 4 and np.ptp(static, axis=0).max() < 6 < 100 < np.ptp(receding, axis=0).max()


@pytest.mark.parametrize("every", [1, 4])
def test_outputs_preserve_variable_frame_rate_timestamps(tmp_path, invoke, stub_predictor, every):
    ticks = [*range(6), *range(6, 42, 6)]  # 30 frames a second, then 5
    pixels = np.zeros((12, 24, 32, 3), np.uint8)
    pixels[8, ..., 2] = 255  # unfamiliar to `stub_predictor`
    video = write_clip(tmp_path / "walk.mov", pixels, ticks=ticks, rate=30)
    assert invoke(predict, video, "--model", "run", "--out", "out", "--every", every, "--png").exit_code == 0
    info = json.loads(Path("out/walk_info.json").read_text())
    expected = pytest.approx([tick / 30 for tick in ticks[::every]], abs=1e-4)
    assert info["timestamps"] == expected
    assert info["frame_indices"] == list(range(0, 12, every))
    assert info["unfamiliar_frame_indices"] == [8]
    assert sorted(int(path.name[:6]) for path in Path("out/walk_frames").iterdir()) == info["frame_indices"]
    with av.open("out/walk_preview.mp4") as preview:
        assert [frame.time for frame in preview.decode(video=0)] == expected
        assert info["timestamps"][-1] < preview.duration / 1e6 < info["timestamps"][-1] + 0.5


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mts", "libx264"), ("a.avi", "libx264"), ("a.mpg", "mpeg2video")],
)
def test_timestamps_start_at_zero_in_display_order(tmp_path, frames, name, codec):
    video = Video(write_clip(tmp_path / name, frames, codec=codec, pixels="yuv420p", rate=25))
    assert [frame.timestamp for frame in video] == pytest.approx(np.arange(10) / 25)


def test_read_frame_supports_random_access(tmp_path, frames):
    def set_key_interval(stream):
        stream.codec_context.gop_size = 4

    path = write_clip(tmp_path / "a.mp4", frames, configure_stream=set_key_interval, **H264)
    expected = decode_pixels(path)
    assert count_frames(path) == 10
    for index in [0, 1, 3, 3, 2, 9, 0, 5, 6, 4]:
        np.testing.assert_array_equal(read_frame(path, index)[0], expected[index])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_rotates_and_mirrors_frames(tmp_path, degrees, mirrored):
    frames = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
    path = write_clip(
        tmp_path / "a.mov", frames, configure_stream=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    rotated = np.rot90(frames, degrees // 90, (1, 2))
    np.testing.assert_array_equal(decode_pixels(path), rotated[:, :, ::-1] if mirrored else rotated)


@pytest.mark.parametrize(
    ("name", "degrees", "shape"), [("a.mp4", 0, (24, 48)), ("a.mkv", 0, (24, 48)), ("a.mp4", 90, (48, 24))]
)
def test_non_square_pixels_are_resampled(tmp_path, frames, name, degrees, shape):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(degrees)

    assert decode_pixels(write_clip(tmp_path / name, frames, configure_stream=configure_stream, **H264))[
        0
    ].shape == (*shape, 3)


# The signals of black, 18% grey and diffuse white are those of ITU-R BT.2408, followed by a highlight.
@pytest.mark.parametrize(("transfer", "signals"), [(16, [0, 0.38, 0.58, 0.75]), (18, [0, 0.38, 0.75, 1])])
def test_pq_and_hlg_tone_map_to_same_values(tmp_path, transfer, signals):
    planes = np.full((3, 16, 64), 512, np.uint16)
    planes[0] = np.repeat(np.rint(64 + 876 * np.array(signals)), 16)
    with av.open(str(tmp_path / "hdr.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 5)
        codec = stream.codec_context
        codec.height = 16
        codec.width = 64
        codec.pix_fmt = "yuv444p10le"
        codec.color_trc = transfer
        codec.color_primaries = 9
        codec.colorspace = 9
        codec.color_range = 1
        frame = av.VideoFrame(64, 16, "yuv444p10le")
        for plane, values in zip(frame.planes, planes, strict=True):
            plane.update(values.tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    (image,) = decode_pixels(tmp_path / "hdr.mkv")
    np.testing.assert_array_equal(read_frame(tmp_path / "hdr.mkv", 0)[0], image)
    np.testing.assert_allclose(image[8, 8::16], np.repeat([[0], [108], [229], [246]], 3, 1), atol=4)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.mp4", "libx264")]
)
@pytest.mark.parametrize("kept_fraction", [0.5, 0.85])
def test_truncated_video_is_rejected(tmp_path, name, codec, kept_fraction):
    noise = np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), np.uint8)
    path = write_clip(tmp_path / name, noise, codec=codec, pixels="yuv420p")
    assert len(list(Video(path))) == Video(path).estimated_frame_count == 40
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        Video(path)


@pytest.mark.parametrize(("name", "options"), [("live.mkv", {"live": "1"}), ("camera.mts", {})])
def test_video_without_duration_metadata_is_read(tmp_path, frames, name, options):
    assert len(list(Video(write_clip(tmp_path / name, frames, options=options, **H264)))) == 10


def test_frames_hidden_by_edit_list_are_not_counted(tmp_path, frames):
    video = Video(write_clip(tmp_path / "trimmed.mp4", frames, ticks=range(-7, 3), **H264))
    assert video.estimated_frame_count == len(list(video)) == 3


@pytest.mark.parametrize(
    "truncate", [lambda data: data[:50], lambda data: data[: data.rindex(b"\x89PNG", 0, -800)]]
)
def test_truncated_video_is_reported_and_writes_no_files(tmp_path, invoke, stub_predictor, frames, truncate):
    video = write_clip(tmp_path / "walk.mov", frames)
    video.write_bytes(truncate(video.read_bytes()))
    outcome = invoke(predict, video, "--model", "run", "--out", "out")
    assert outcome.exit_code == 1 and "walk.mov" in outcome.stderr and not list(Path("out").iterdir())


def test_black_bars_are_invalid_in_every_output(tmp_path, invoke):
    pixels = np.zeros((3, 48, 96, 3), np.uint8)
    pixels[:, :, 16:80] = np.random.default_rng(0).integers(60, 256, (3, 48, 64, 3))
    for name, frames in [("bars.mov", pixels), ("plain.mov", pixels[:, :, 16:80].copy())]:
        arguments = ["--model", TRAINED_RUN, "--out", "out", "--png", "--ply", "--fov", 80]
        assert invoke(predict, write_clip(tmp_path / name, frames), *arguments).exit_code == 0
    depth = np.load("out/bars_depth.npy")
    np.testing.assert_allclose(depth[:, :, 16:80], np.load("out/plain_depth.npy"), rtol=1e-4)
    assert np.isnan(depth).mean() == pytest.approx(1 / 3)
    assert json.loads(Path("out/bars_info.json").read_text())["valid_fraction"] == pytest.approx([2 / 3] * 3)
    assert b"element vertex 3072\n" in Path("out/bars_frames/000002_points.ply").read_bytes()
    assert len(decode_pixels("out/bars_preview.mp4")) == 3


def test_point_cloud_rejects_spherical_video(tmp_path, invoke, stub_predictor, frames):
    path = tmp_path / "sphere.mp4"
    write_video(path, frames, Fraction(5))
    tags = {
        "Spherical": "true",
        "Stitched": "true",
        "StitchingSoftware": "x",
        "ProjectionType": "equirectangular",
    }
    xml = "".join(f"<GSpherical:{key}>{value}</GSpherical:{key}>" for key, value in tags.items()).encode()
    box = (24 + len(xml)).to_bytes(4) + b"uuid" + bytes.fromhex("ffcc8263f8554a938814587a02521fdd") + xml
    # Appends the box to the track, which grows with the movie box around it.
    data = bytearray(path.read_bytes())
    for name in (b"moov", b"trak"):
        start = data.rindex(name) - 4
        size = int.from_bytes(data[start : start + 4])
        data[start : start + 4] = (size + len(box)).to_bytes(4)
    path.write_bytes(data[: start + size] + box + data[start + size :])
    assert invoke(predict, path, "--model", "run", "--out", "out", "--no-previews").exit_code == 0
    outcome = invoke(predict, path, "--model", "run", "--out", "out", "--ply", "--fov", 90)
    assert outcome.exit_code == 1 and "spherical" in outcome.stderr


def test_playlist_with_video_suffix_is_rejected(tmp_path, frames):
    write_clip(tmp_path / "other.mov", frames)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mov\n")
    with pytest.raises(InputError, match=r"list\.mp4"):
        Video(tmp_path / "list.mp4")


def test_video_exceeding_free_disk_space_is_rejected(tmp_path, invoke, stub_predictor, frames, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30000))
    outcome = invoke(predict, write_clip(tmp_path / "walk.mov", frames), "--model", "run", "--out", "out")
    assert outcome.exit_code == 1 and "--every" in outcome.stderr
    assert "need 64.0 kB, and 30.0 kB are free" in outcome.stderr


def test_user_file_in_frames_directory_is_preserved(tmp_path, invoke, stub_predictor, frames):
    arguments = [
        write_clip(tmp_path / "walk.mov", frames[:3]),
        "--model",
        "run",
        "--out",
        "out",
        "--no-previews",
    ]
    invoke(predict, *arguments, "--png")
    Path("out/walk_frames/notes.txt").write_text("user data")
    invoke(predict, *arguments, "--png", "--every", 3)
    assert sorted(path.name for path in Path("out/walk_frames").iterdir()) == [
        "000000_depth.png",
        "notes.txt",
    ]
    invoke(predict, *arguments)
    assert [path.name for path in Path("out/walk_frames").iterdir()] == ["notes.txt"]
    assert len(np.load("out/walk_depth.npy")) == 3


def test_sigterm_during_video_leaves_no_files(tmp_path, monkeypatch, stub_predictor, frames):
    video = write_clip(tmp_path / "walk.mov", frames)
    out = tmp_path / "out"
    monkeypatch.setattr(videos, "write_video", lambda *_: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(
        sys, "argv", ["sigmadepth", "predict", str(video), "--model", "run", "--out", str(out)]
    )
    monkeypatch.setattr(main, "is_main_process", lambda: False)  # skips the logging setup
    handlers = {
        signal_number: signal.signal(signal_number, signal.SIG_DFL)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }
    try:
        with pytest.raises(SystemExit) as exit_info:
            main.main()
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
    assert exit_info.value.code == 143 and not list(out.iterdir())
