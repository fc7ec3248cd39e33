import csv
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmadepth.common.errors import InputError
from sigmadepth.data.discovery import lists
from sigmadepth.data.discovery.listing import raise_problems
from sigmadepth.data.pairs import load_pairs, read_pair

CLEAN = """rgb,depth,category,scene,depth_scale
salle à manger/a 1.png,salle à manger/a 1_depth.png,café,one,1000
hall/b.png,hall/b_depth.png,hall,two,1000
"""


@pytest.fixture
def files(save_pair):
    save_pair("salle à manger/a 1.png", "salle à manger/a 1_depth.png")
    save_pair("hall/b.png", "hall/b_depth.png")


def describe_pairs(pairs):
    return [(pair.rgb, pair.depth, pair.category, pair.scene, pair.encoding) for pair in pairs]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace("1000", "1000,0"), "utf-8"),
        (CLEAN.replace(",", " , "), "utf-8"),
        (CLEAN.upper(), "utf-8"),
        (unicodedata.normalize("NFD", CLEAN), "utf-8"),
        (CLEAN.replace("\n", "\n\n,,,,\n"), "utf-8"),
        ("Depth,,,,\nMy rooms, May,,,\n\n" + CLEAN + "Total,2,,,\n", "utf-8"),
        (CLEAN.replace("/", "\\"), "utf-8"),
        (CLEAN.replace("\n", ",,\n"), "utf-8"),
        ("# " + CLEAN + "# old.png,old_depth.png,hall,two,1000", "utf-8"),
        (CLEAN.replace("\nhall", "\n" + CLEAN.splitlines()[0] + "\nhall"), "utf-8"),
        (
            CLEAN.replace(
                "rgb,depth,category,scene,depth_scale", "Image path,Depth map,Room type,Scene ID,Depth scale"
            ),
            "utf-8",
        ),
        ("\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()), "utf-8"),
    ],
)
def test_list_accepts_encodings_and_dialects(files, save, text, encoding):
    clean = describe_pairs(load_pairs(save("clean.csv", CLEAN)))
    assert [row[2:4] for row in clean] == [("café", "one"), ("hall", "two")]
    assert describe_pairs(load_pairs(save("saved.csv", text, encoding=encoding))) == clean


@pytest.mark.parametrize(
    "row", ["{},{}", "{} {}", "/{} /{} 518.8579", '"{}"\t"{}"', "1.5 {} 1.52 {}", "7;{};{}", "{1},{0}"]
)
def test_list_without_header_is_parsed(files, save, metres, row):
    text = "\n".join(
        row.format(f"{stem}.png", f"{stem}_depth.png") for stem in ["salle à manger/a 1", "hall/b"]
    )
    pairs = load_pairs(save("list.txt", text), depth_scale=1000)
    assert pairs.scenes == ["salle à manger", "hall"]
    np.testing.assert_array_equal(read_pair(pairs[0])[1], metres)


@pytest.mark.parametrize(
    ("text", "rgb", "depth"),
    [
        ("0 depth/0.png 0 rgb/0.png", "rgb/0.png", "depth/0.png"),
        ("1 hall/a.png 1 hall/a.npy", "1 hall/a.png", "1 hall/a.npy"),
        ("depth,right,image\nc.npy,b.jpg,a.png", "a.png", "c.npy"),
        ("# rgb and depth pairs\na.png b.npy", "a.png", "b.npy"),
        ("RGB depth list\nrgb,depth\na.png,b.npy", "a.png", "b.npy"),
        ("#1.png,#1.npy", "#1.png", "#1.npy"),
        ("category,rgb,depth\n#2 hall,a.png,b.npy", "a.png", "b.npy"),
        ("category,rgb,depth\naverage,a.png,b.npy", "a.png", "b.npy"),
        ('rgb,depth,note\na.png,b.npy,"first line\nsecond line"', "a.png", "b.npy"),
        ("nyu_depth/x.jpg None\nnyu_depth/a.jpg nyu_depth/a.npy", "nyu_depth/a.jpg", "nyu_depth/a.npy"),
    ],
)
def test_list_selects_image_and_depth_columns(tmp_path, save, save_pair, text, rgb, depth):
    save_pair(rgb, depth)
    (pair,) = load_pairs(save("list.txt", text))
    assert (pair.rgb, pair.depth) == (tmp_path / rgb, tmp_path / depth)


NAMES = st.text("abZ09 _-,;.'\"éüßñÉÑ€°()&=", min_size=1, max_size=12).filter(
    lambda name: name == name.strip()
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(NAMES, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_list_round_trips_names_in_any_dialect(stems, delimiter, encoding, quoting):
    rows = [(f"{stem}.jpg", f"{stem}.png") for stem in stems]
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "a.csv").open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("rgb", "depth"), *rows])
        assert [(pair.rgb.name, pair.depth.name) for pair in load_pairs(Path(directory, "a.csv"))] == rows


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*',; \t"\n\r\0#/', "a.png", "b.npy", "rgb", "depth", "scale", "None", "1"])))
def test_fuzzed_list_loads_or_raises_input_error(pieces):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a.csv").write_text("".join(pieces), newline="")
        try:
            assert len(list(load_pairs(Path(directory, "a.csv")))) > 0
        except InputError as error:
            assert "a.csv" in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no pairs"),
        ("rgb,depth\n", "has no pairs"),
        (CLEAN.replace("one,1000", "one,1.000"), r"row 2: depth_scale '1\.000' has an ambiguous separator"),
        (CLEAN.replace("two,1000", "two,mm"), "row 3: depth_scale 'mm' is not a number"),
        (CLEAN.replace("two,1000", "two,-1"), "row 3: depth_scale must be above 0"),
        (CLEAN.replace("hall/b_depth.png", ""), "row 3: has no depth file"),
        (CLEAN.replace("hall,two", "hall,"), "row 3: has no scene"),
        (CLEAN.replace("café", "tea, coffee"), "row 2 has 6 cells, not 5"),
        (CLEAN.replace("\nhall", "\nc,c_depth,hall,two,1000\nhall"), "row 3: has no rgb file"),
        (CLEAN.replace("category", "scene"), "'scene' and 'scene' conflict"),
        ("left,right,depth\na.png,b.jpg,c.npy", "row 1 .* expected a header such as rgb,depth"),
        ("a.png,\nb.png,b.npy", "row 1 .* no known header or full row"),
        ("a.png a.npy\nb.png", "row 2: has no rgb file"),
        ('rgb,depth,note\na.png,a.npy,"5 inch\nb.png,b.npy,', "row 2 has an unmatched quote"),
        ("rgb,depth,split\na.png,a.npy,train\nb.png,b.npy,test", "several splits"),
    ],
)
def test_invalid_list_error_names_row_and_cause(save, text, cause):
    with pytest.raises(InputError, match=cause):
        load_pairs(save("list.csv", text))


@pytest.mark.parametrize("text", ["rgb,depth (mm)\na.png,a.npy", "rgb,depth,unit\na.png,a.npy,MM"])
def test_list_unit_sets_depth_scale(save, text):
    assert load_pairs(save("list.csv", text))[0].encoding.stated_scale == 1000


def test_conflicting_depth_scale_is_rejected(save):
    with pytest.raises(InputError, match="row 2: its depth_scale is 1000, but the option is 256"):
        load_pairs(save("list.csv", CLEAN), depth_scale=256)


def test_missing_file_does_not_resolve_to_parent_directory(save, save_pair):
    save_pair("set/a.png", "set/a.npy")
    save_pair("b.png", "b.npy")
    pairs = load_pairs(save("set/list.csv", "a.png,a.npy\nb.png,b.npy"))
    with pytest.raises(InputError, match=r"list\.csv, row 2: .*set/b\.png: no such file"):
        read_pair(pairs[1])


@pytest.mark.parametrize("limit", ["MAX_PAIRS", "MAX_LIST_BYTES"])
def test_list_over_size_limit_is_rejected(save, monkeypatch, limit):
    monkeypatch.setattr(lists, limit, 5)
    with pytest.raises(InputError, match="over the limit"):
        load_pairs(save("list.csv", "a.png,a.npy\n" * 7))


def test_raise_problems_shows_each_cause():
    problems = [f"rooms/{number}.png: has no unit; its median is {number}.5 m" for number in range(40)]
    with pytest.raises(InputError) as error_info:
        raise_problems([*problems, "rooms/last.png: is empty"])
    assert str(error_info.value).count("has no unit") == 3 and "is empty" in str(error_info.value)
