import pytest

from sigmadepth.common.redaction import PathRedactor


@pytest.mark.parametrize(
    "path",
    [
        "/home/a b/dino",
        "~/dino/",
        "../a/dino",
        "C:\\a\\dino",
        "D:/a/dino",
        "\\\\nas\\a\\dino",
        "file:///a/dino",
    ],
)
def test_redactor_keeps_only_the_last_path_component(path):
    assert PathRedactor()({path: [f"expert:{path}", 1]}) == {"local:dino": ["expert:local:dino", 1]}


def test_redactor_gives_distinct_paths_distinct_names():
    assert PathRedactor()(["/srv/x", "/mnt/x", "/srv/x"]) == ["local:x", "local:x-2", "local:x"]


def test_redactor_preserves_non_path_strings():
    names = ["facebook/dinov2-small", "/b/bedroom", "/c/church/indoor", "hall / stairs", "https://x.org/a/b"]
    assert PathRedactor()(names) == names
