from sigmadepth.evaluate.ood_protocol import OodProtocol


def test_protocol_sorts_directories_numerically_and_files_lexicographically(tmp_path):
    names = ["2/10.png", "2/9.png", "10/1.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert OodProtocol(patterns=("**/*.png",)).select_files(tmp_path) == [tmp_path / name for name in names]
