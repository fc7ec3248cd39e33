import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import yaml
from huggingface_hub import CommitOperationAdd, HfApi, ModelCard, RepoUrl

from sigmadepth.cli.export import push
from sigmadepth.common.errors import InputError
from sigmadepth.infer import Predictor
from sigmadepth.store import hub, locate


@pytest.fixture
def api(monkeypatch):
    mock = create_autospec(HfApi, instance=True)
    mock.create_repo.return_value = RepoUrl("https://huggingface.co/me/rooms", "https://huggingface.co")
    mock.list_repo_files.return_value = [".gitattributes"]
    mock.model_info.return_value = SimpleNamespace(private=True)
    monkeypatch.setattr(hub, "HfApi", lambda: mock)
    return mock


def extract_last_commit(api, tmp_path):
    """Return a directory with the files that the last commit added, and the names that it deleted."""
    remote = Path(tempfile.mkdtemp(dir=tmp_path))
    deleted = []
    (remote / "weights").mkdir()
    for operation in api.create_commit.call_args.args[1]:
        if isinstance(operation, CommitOperationAdd):
            with operation.as_file() as file:
                (remote / operation.path_in_repo).write_bytes(file.read())
        else:
            deleted.append(operation.path_in_repo)
    return remote, deleted


@pytest.fixture
def stored_run(tmp_path):
    """A run of the first release, with every kind of detector."""
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/run", tmp_path / "stored")


def edit_file(path, change):
    content = yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else json.loads(path.read_text())
    change(content)
    path.write_text(yaml.safe_dump(content) if path.suffix == ".yaml" else json.dumps(content))


def test_push_uploads_only_run_files_and_round_trips(
    api, invoke, trained_run, save_photo, tmp_path, monkeypatch
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    save_photo("run/my_room.png")
    scores = dict.fromkeys(["sirmse", "rmse", "mae", "rel", "delta1", "delta2", "delta3"], 0.1234)
    Path("scores.json").write_text(json.dumps({"images": 7, "methods": {"<b>a|b": scores}}))
    api.list_repo_files.return_value = ["manifest.json", "weights/old.safetensors", "LICENSE"]
    invoke(push, run, "me/rooms", "--metrics", "scores.json")
    assert api.create_repo.call_args.kwargs["private"] is True

    remote, deleted = extract_last_commit(api, tmp_path)
    assert deleted == ["weights/old.safetensors"]
    assert {path.name for path in remote.iterdir()} == {
        "README.md",
        "config.yaml",
        "manifest.json",
        "weights",
    }
    card = ModelCard((remote / "README.md").read_text())
    assert card.data.pipeline_tag == "depth-estimation"
    assert r"| &lt;b&gt;a\|b | 0.1234 |" in card.text and "| base | 0." in card.text

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: remote)
    depths = [Predictor.from_pretrained(source)(run / "my_room.png").depth for source in ("me/rooms", run)]
    np.testing.assert_array_equal(*depths)


def test_push_rejects_public_or_unrelated_repository(api, trained_run):
    api.model_info.return_value.private = False
    with pytest.raises(InputError, match="is public; pass --public"):
        hub.push_run(trained_run, "me/rooms")
    api.list_repo_files.return_value = ["README.md", "model.safetensors"]
    with pytest.raises(InputError, match="something other than a sigmadepth run"):
        hub.push_run(trained_run, "me/rooms", public=True)
    api.create_commit.assert_not_called()


def test_upload_failure_raises_input_error(api, trained_run):
    api.create_repo.side_effect = OSError("401 Unauthorized")
    with pytest.raises(InputError, match=r"could not upload to me/rooms.*401"):
        hub.push_run(trained_run, "me/rooms")


def test_push_excludes_local_paths_and_unlisted_files(api, stored_run, save_photo, tmp_path):
    paths = {"backbone": "/home/secret client/dino", "checkpoint": "C:\\Users\\secret\\weights"}
    edit_file(stored_run / "manifest.json", lambda manifest: manifest["members"][0]["network"].update(paths))
    edit_file(stored_run / "config.yaml", lambda config: config["base"]["network"].update(paths))
    edit_file(stored_run / "config.yaml", lambda config: config["base"].update(init_from="../secret/run"))
    edit_file(
        stored_run / "config.yaml", lambda config: config["rooms"].update(model="https://a:secret@x/m?secret")
    )
    with (stored_run / "config.yaml").open("a") as config:
        config.write("# a secret note\n")
    for name in ["split.json", "previous/manifest.json", "weights/mine.safetensors", "logs/mine.json"]:
        (stored_run / name).parent.mkdir(exist_ok=True)
        (stored_run / name).write_text('{"secret": 1}')
    photo = save_photo("a.png")
    hub.push_run(stored_run, "me/rooms")
    remote, _ = extract_last_commit(api, tmp_path)
    assert [path.name for path in remote.rglob("*.*") if b"secret" in path.read_bytes()] == []
    (stored_run / "split.json").unlink()
    for distilled in (False, True):
        pushed, local = (
            Predictor.from_pretrained(run, distilled=distilled)(photo) for run in (remote, stored_run)
        )
        np.testing.assert_array_equal(pushed.interval(0.5), local.interval(0.5))
        assert pushed.ood_score == local.ood_score


def test_training_embeddings_are_uploaded_only_on_request(api, stored_run, save_photo, tmp_path):
    edit_file(stored_run / "manifest.json", lambda manifest: manifest.update(default_detector="knn"))
    api.list_repo_files.return_value = ["manifest.json", "weights/ood_knn.safetensors"]
    for embeddings in (False, True):
        hub.push_run(stored_run, "me/rooms", embeddings=embeddings)
        remote, deleted = extract_last_commit(api, tmp_path)
        assert (remote / "weights/ood_knn.safetensors").exists() == embeddings == (not deleted)
        assert ("embedding of every training image" in (remote / "README.md").read_text()) == embeddings
        assert Predictor.from_pretrained(remote)(save_photo("a.png")).ood_score is not None


def test_video_run_card_states_no_calibration(api, stored_run, tmp_path):
    def convert_to_video_run(manifest):
        manifest["members"][0]["relative"] = True
        manifest["meta"].update(rules={}, members={})

    edit_file(stored_run / "manifest.json", lambda manifest: manifest["data"].update(held_out=9))
    hub.push_run(stored_run, "me/rooms")
    assert "with a calibrated sigma" in (extract_last_commit(api, tmp_path)[0] / "README.md").read_text()
    edit_file(stored_run / "manifest.json", convert_to_video_run)
    hub.push_run(stored_run, "me/rooms")
    card = (extract_last_commit(api, tmp_path)[0] / "README.md").read_text()
    assert "is not calibrated" in card and not any(word in card for word in ["interval", "metres", "scores"])


def test_public_push_requires_clean_history(api, stored_run):
    api.list_repo_files.return_value = ["manifest.json"]
    hub.push_run(stored_run, "me/rooms", embeddings=True)
    for title in (api.create_commit.call_args.kwargs["commit_message"], "Upload a sigmadepth run"):
        api.list_repo_commits.return_value = [SimpleNamespace(title=title)]
        with pytest.raises(InputError, match="earlier commits"):
            hub.push_run(stored_run, "me/rooms", public=True)
    hub.push_run(stored_run, "me/rooms")
    api.update_repo_settings.assert_not_called()
    title = api.create_commit.call_args.kwargs["commit_message"]
    api.list_repo_commits.return_value = [SimpleNamespace(title=title)]
    hub.push_run(stored_run, "me/rooms", public=True)
    api.update_repo_settings.assert_called_once_with("me/rooms", private=False)


@pytest.mark.parametrize(
    "name",
    [
        *[
            "runs/demo",
            "my_runs/v2",
            "Outputs/a",
            "models/a",
            "./a/b",
            "../b",
            "~/b",
            "/a/b",
            "a/b/c",
            "a/b/",
        ],
        *["a/manifest.json", "here/typo", "above/rooms", Path("me/rooms")],
    ],
)
def test_path_like_name_is_never_sent_to_hub(api, stored_run, tmp_path, monkeypatch, name):
    shutil.copytree(stored_run, tmp_path / "above/rooms")
    (tmp_path / "elsewhere/here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("asked the Hub"))
    with pytest.raises(InputError, match="not a run directory"):
        locate.locate_model(name)
    if isinstance(name, str):
        with pytest.raises(InputError, match="looks like a local path"):
            hub.push_run(stored_run, name)
    assert api.mock_calls == []


def test_parse_hub_id_accepts_valid_ids():
    names = ["alice/rooms", "depth-anything/v2.1", "hf://runs/demo"]
    assert list(map(locate.parse_hub_id, names)) == ["alice/rooms", "depth-anything/v2.1", "runs/demo"]
