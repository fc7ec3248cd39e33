import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmadepth.common.errors import InputError
from sigmadepth.store.config import Config
from sigmadepth.store.config_files import PRESET_DIRECTORY, load_config

VALID_CONFIG = "seed: 3\nrooms:\n  groups: {café: [a]}\nbase:\n  training: {learning_rate: 1e-4}\n"


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESET_DIRECTORY.iterdir()))
def test_presets_round_trip_through_yaml(preset):
    config = load_config(preset)
    assert Config.model_validate(yaml.safe_load(yaml.safe_dump(config.model_dump(mode="json")))) == config


def test_paper_preset_matches_publication():
    config = load_config("paper")
    stages = [config.base.training, config.experts.training, config.meta.training]
    assert [(stage.epochs, stage.learning_rate, stage.batch_size, stage.weight_decay) for stage in stages] == [
        (5, 1e-5, 1, 0), (10, 2e-6, 1, 0), (10, 2e-6, 1, 0),
    ]  # fmt: skip
    assert (stages[2].alpha, stages[2].beta, stages[2].gamma, config.meta.network.tau) == (1, 0.01, 1e-4, 1)
    assert (config.split.by, config.members, config.base.network.head) == ("image", {}, "paper")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_overrides_apply_for_any_encoding_and_newline(encoding, newline, tmp_path):
    (tmp_path / "c.yaml").write_text(VALID_CONFIG, encoding=encoding, newline=newline)
    config = load_config("tiny", tmp_path / "c.yaml")
    assert (config.seed, config.rooms.groups, config.base.training.learning_rate) == (
        3,
        {"café": ["a"]},
        1e-4,
    )
    assert config.base.training.epochs == load_config("tiny").base.training.epochs


def test_no_break_spaces_and_ambiguous_scalars_are_parsed(tmp_path):
    text = "rooms:\n  groups: {y: [08, 1e3, n]}".replace(" ", "\N{NO-BREAK SPACE}")
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    assert load_config("tiny", tmp_path / "c.yaml").rooms.groups == {"y": ["08", "1e3", "n"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("base: {trainig: {}}", "base.trainig: unknown key"),
        ("seed: 1\nseed: 2", "'seed' appears twice, again on line 2"),
        ("meta: {training: &a {}}\ndistillation: {<<: *a, epochs: 1, epochs: 2}", "'epochs' appears twice"),
        ("meta: {network: {tau: 0}}", "meta.network.tau"),
        ("base: {training: {learning_rate: .nan}}", "learning_rate"),
        ("members: {a: {source: b}}", "members.a.source"),
        ("base:\n\ttraining: {}", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("- 1", "top level"),
        ("rooms: {groups: {a: [Hall], b: [hall]}}", "'hall' is in more than one group"),
        ("#" * (1 << 21), "limit of 1 MB"),
    ],
    ids=range(11),
)
def test_invalid_config_error_names_file_and_cause(text, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        load_config("tiny", tmp_path / "c.yaml")
    assert "c.yaml" in str(error.value) and cause in str(error.value)


KEYS = st.sampled_from([*Config.model_fields, "network", "training", "size", "source", "groups", 1, None])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40) | VALUES.map(lambda value: yaml.safe_dump(value, sort_keys=False).encode()))
def test_arbitrary_file_loads_or_raises_input_error(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "any.yaml"
    file.write_bytes(content)
    try:
        assert min(load_config("tiny", file).image_size) > 0
    except InputError as error:
        assert "any.yaml" in str(error)
