import threading

from sigmadepth.infer.files import jobs
from sigmadepth.infer.files.outputs import OutputOptions

# Only a failing test reaches this timeout.
TIMEOUT_SECONDS = 30


def test_reading_and_saving_overlap_with_inference(stub_predictor, save_photo, tmp_path, monkeypatch):
    """The model blocks until the next batch is read and the previous one is saved, which requires other threads."""
    batch_size = stub_predictor.batch_size
    photos = [save_photo(f"{index:02}.png", index) for index in range(20)]
    counts = {"read": 0, "saved": 0}
    condition = threading.Condition()
    threads = set()

    def count_calls(name, function):
        def call(*arguments):
            result = function(*arguments)
            with condition:
                counts[name] += 1
                threads.add(threading.current_thread())
                condition.notify_all()
            return result

        return call

    submit_original = stub_predictor.submit_batch
    submitted = []

    def wait_and_submit(batch, weights):
        read_count = min(len(submitted) + 2 * batch_size, len(photos))
        saved_count = len(submitted)
        with condition:
            assert condition.wait_for(
                lambda: counts["read"] >= read_count and counts["saved"] >= saved_count, TIMEOUT_SECONDS
            )
        assert (
            len(batch) == batch_size
            and counts["read"] <= len(submitted) + batch_size + stub_predictor.max_pending_count
        )
        submitted.extend(batch)
        return submit_original(batch)

    monkeypatch.setattr(stub_predictor, "prepare_image", count_calls("read", stub_predictor.prepare_image))
    monkeypatch.setattr(jobs, "_save_photo", count_calls("saved", jobs._save_photo))
    monkeypatch.setattr(stub_predictor, "submit_batch", wait_and_submit)
    outcomes = jobs.predict_files(stub_predictor, photos, tmp_path / "out", OutputOptions(previews=False))
    assert [outcome.stem for outcome in outcomes] == [photo.stem for photo in photos]
    assert threading.current_thread() not in threads


def test_model_on_all_cores_waits_for_previous_batch_to_be_saved(
    stub_predictor, save_photo, tmp_path, monkeypatch
):
    photos = [save_photo(f"{index:02}.png", index) for index in range(9)]
    submit_original = stub_predictor.submit_batch
    saved_counts = []

    def count_and_submit(batch, weights):
        saved_counts.append(len(list(tmp_path.glob("out/*_info.json"))))
        return submit_original(batch)

    monkeypatch.setattr(stub_predictor, "submit_batch", count_and_submit)
    stub_predictor.uses_all_cores = True
    outcomes = jobs.predict_files(stub_predictor, photos, tmp_path / "out", OutputOptions(previews=False))
    assert [outcome.stem for outcome in outcomes] == [photo.stem for photo in photos]
    assert saved_counts == list(range(0, 9, stub_predictor.batch_size))
