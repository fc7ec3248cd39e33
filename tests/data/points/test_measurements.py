import numpy as np
import pytest
import torch
from PIL import Image

from sigmadepth.common.errors import InputError
from sigmadepth.data.cameras.intrinsics import FieldOfView
from sigmadepth.data.depth.units import Encoding
from sigmadepth.data.points.measurements import load_measurements
from sigmadepth.data.points.tables import parse_distance

SIZE = (480, 640)
POINTS = [[600, 20, 2.5], [30.5, 400, 1.25]]


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", scale=None):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return load_measurements(SIZE, tmp_path / "a.csv", encoding=Encoding(scale))

    return read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "600,20,2.5\n30.5,400,1.25",
        "x,y,metres\r\n600,20,2.5\r\n\r\n,,\r\n30.5,400,1.25,\r\n",
        "sep=;\nX;Y;Distance (m)\n600;20;2,500\n30,5;400;1,250\n",
        'Survey of 3 May\nDistance [cm],note,Y (px),X (px)\n250,"a, b",20,600\n125,,400,"30,5"\nTotal,,420,630.5',
        "# x y depth_mm\n6.0e+02 2.0e+01 2.5e+03\n# 1 1 1\n3.05e+01   4e2\t1250\n",
        "row\tcol\tdepth_mm\n20\t600\t2500\n400\t30.5\t1250",
        ",u,v,z,depth_sigma\n0,600,20,2.5,0.1\n1,30.5,400,1.25,0.1",
        "row,x,y,metres\n1,600,20,2.5\n2,30.5,400,1.25",
        "#,pixel_y,pixel_x,range\n1,20,600,2.5\n2,400,30.5,1.25",
        "x,y,distance,unit\n600,20,250,cm\n30.5,400,1250,MM",
        "label,x,y,metres\n#2 door,600,20,2.5\nTotal station,30.5,400,1.25\nTotal,630.5,420,3.75",
        'x,y,"depth\n(cm)",note\n600,20,250,"door,\nleft side"\n30.5,400,125,',
        "# y,x,cm\n20 600 250\n400 30.5 125",
        "Survey of 3 May\n# from the laser meter\n#1,1,1\n600,20,2.5\n#2,2,2\n30.5,400,1.25",
        "x|y|metres\n-|-|-\n600|20|2.5\nx|y|metres\n30.5|400|1.25\nMeasured by Ann",
        "door, 600, 20, 2.5 m\ntable, 30.5, 400, 125cm",
        "image,x,y,distance in metres\na.jpg,600,20,2.5\na.jpg,30.5,400,1.25",
    ],
)
def test_table_accepts_encodings_and_dialects(read, text, encoding):
    assert read(text, encoding).values.tolist() == POINTS


def test_points_beyond_max_depth_are_dropped(tmp_path):
    (tmp_path / "a.csv").write_text("5,5,9\n6,6,2")
    near = load_measurements(SIZE, tmp_path / "a.csv", encoding=Encoding(max_depth=4))
    assert (near.values.tolist(), near.lines) == ([[6, 6, 2]], [2])


def test_table_converts_units(read):
    assert read("600,20,2500\n30.5,400,1250", scale=1000).values.tolist() == POINTS
    assert read("x,y,depth (ft)\n5,5,10").values[0, 2] == pytest.approx(3.048)
    assert read("x,y,metres\n5,5,150").values[0, 2] == 150
    assert read("x,y,depth,unit\n5,5,10,ft").values[0, 2] == pytest.approx(3.048)
    assert [parse_distance(text)[0] for text in ["2.5", "2,5", "250 cm", "2 500 mm"]] == [2.5] * 4
    with pytest.raises(InputError, match="remove one of them"):
        read("x,y,cm\n5,5,250", scale=1000)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5,5,2", False),
        ("x,y,depth\n5,5,2", False),
        ("5,5,2 m\n6,6,2", False),
        ("5,5,2 m\n6,6,7 ft", True),
        ("x,y,metres\n5,5,2", True),
        ("x,y,depth,unit\n5,5,2,m", True),
    ],
)
def test_is_unit_stated_requires_unit_in_every_row(read, text, expected):
    assert read(text).is_unit_stated == expected


def test_table_logs_skipped_numeric_rows(read, caplog):
    assert read("label,x,y,m,id\n# remark\na,5,5,2.5,1\n# b,6,6,2,2\nc,7,7,2,3\nSum,12,12,4.5").lines == [
        3,
        5,
    ]
    assert "row 4, row 6" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,d\n5,5,2\n6,6,\n7,7,2", "row 3: distance '' is not a number"),
        ("x,y,d\n5,5,2\n6o,6o,2", "row 3: x '6o' is not a number"),
        ("x,y,d\n5,5,2\n6,6,nan", r"row 3 \(6, 6, nan\) is not finite"),
        ("x,y,d\n5,5,2\n6,6,1e308\n7,7,2", "row 3 .* has no distance from"),
        ("x,y,d\n5,5,2,5", "row 2 has 4 cells, not 3"),
        ("5,5,2,5\n6,6,2,5", "row 1 has 4 cells, not 3; expected a header such as x,y,metres"),
        ("x,y,metres,note\n20,40,2,5", "decimal comma"),
        ("x,y,metres,note\n9,9,2.5,door\n20,40,2,5", "decimal comma"),
        ("5,5\n6,6", "row 1 .* expected a header"),
        ("5,5,\n6,6,2", "row 1 .* expected a header"),
        ("5 5 2\n6,6,2\n7,7,2", "row 1 .* expected a header"),
        ("x,y,d\n#DIV/0!,5,2\n6,6,2", "row 2: x '#DIV/0!' is not a number"),
        ("label,x,y,d\n#2 door,5,,2\nb,6,6,2", "row 2: y '' is not a number"),
        ('x,y,d,note\n5,5,2,"\n6,6,2,"', "row 2 has an unmatched quote"),
        ("x;y;mm\n5;5;900\n6;6;1.250", "'1.250' can be read in two ways"),
        ('x,y,m\n5.5,5,2\n"1,100",6,2', "'1,100' can be read in two ways"),
        ("5,5,2500", "1000 for millimetres"),
        ("5,5,250", "--depth-scale"),
        ("x,y,depth (rods)\n5,5,2", "expected one unit .* rods"),
        ("x,y,metres,unit\n5,5,2,ft", "expected one unit .* metres and ft"),
        ("x,y,depth,unit\n5,5,7,ft\n6,6,8,", "row 3: expected one unit"),
        ("x,y,depth,uom\n5,5,7,ft", "'uom' holds units"),
        ("x,y,distance\npx,px,cm\n600,20,250", "row 2: distance 'cm'"),
        ("x (m),y (m),z (m)\n5,5,2", "not in pixels"),
        ("x,y,depth,Depth\n5,5,2,3", "'depth' and 'Depth' conflict"),
        ("row,col,x,y,z\n5,5,1,1,2", "'x' and 'col' conflict"),
        ("frame,x,y,depth\n1,5,5,2\n2,5,5,2", "points of 2 photos"),
        *[
            (f"{header}\n20,40,2.5", "expected a header such as x,y,metres")
            for header in ["rows,cols,depth", "py,px,depth", "# i,j,value", "x,y,disparity", "a;b;c"]
        ],
        ("# rows cols depth\n20 40 2.5", "expected a header"),
        ("Dear Ann,\nhere they are.", "expected a header"),
    ],
)
def test_invalid_table_error_names_cause(read, text, cause):
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        ([[5, 5, 2], [700, 5, 2]], r"point 1 \(700, 5, 2\) lies outside the 640×480"),
        ([[20, 600, 2], [400, 30, 2]], "swapped"),
        ([[0.5, 0.25, 2], [1, 0, 2]], "normalised"),
        ([[-1.5, 0.2, 2], [1.4, -2, 3]], "lies outside"),
        ([[x, y, 2] for x in range(8) for y in range(8)], "coarser grid"),
        ([[5, np.inf, 2]], "not finite"),
        ([[5, 5, 0]], "no distance from"),
        ([[5, 5, 2], [6, 6, 2], [7, 7, 1e308]], "point 2 .* no distance from"),
        ([[5, 5, 2], [6, 6, 2], [7, 7, 1e-308]], "point 2 .* no distance from"),
        ([[5, 5, 2500]], "millimetres"),
        (np.ones((3, 5)), "transpose"),
        (np.ones((48, 64)), "sensor_depth"),
        ([[5, 5, 2], [5, 5]], "equal length"),
        ([["5", "5", "2"]], "plain numbers"),
    ],
)
def test_invalid_points_error_names_cause(points, cause):
    with pytest.raises(InputError, match=cause):
        load_measurements(SIZE, points)


def test_points_are_copied_and_clipped_to_image():
    tensor = torch.tensor(POINTS, requires_grad=True)
    for value in [tensor, tensor.bfloat16(), list(map(tuple, POINTS))]:
        assert load_measurements(SIZE, value).values.tolist() == POINTS
    border = np.array([[-0.5, 479.9, 2], [0, 0, 2]])
    assert (
        load_measurements(SIZE, border).values.tolist() == [[0, 479, 2], [0, 0, 2]] and border[0, 0] == -0.5
    )
    assert [load_measurements(SIZE, value).count for value in [(5, 5, 2), []]] == [1, 0]


@pytest.mark.parametrize("noise", [5, -0.01, np.nan, [0.01] * 3])
def test_sensor_noise_validates_range_and_shape(noise):
    assert load_measurements(SIZE, POINTS, sensor_noise=[0.01, 0]).noise.tolist() == [0.01, 0]
    with pytest.raises(InputError, match=r"sensor_noise (is|must be) a"):
        load_measurements(SIZE, POINTS, sensor_noise=noise)


def test_sensor_depth_is_validated():
    zones = np.zeros((8, 8))
    zones[0, :5] = 2, np.nan, np.inf, -1, 0
    assert load_measurements(SIZE, sensor_depth=zones).get_points(SIZE).tolist() == [[39.5, 29.5, 2]]
    millimetres = np.full((48, 64), 2500, np.uint16)
    assert (load_measurements(SIZE, sensor_depth=millimetres, encoding=Encoding(1000)).values == 2.5).all()
    for bad, cause in [
        (millimetres, "unit is not given"),
        (millimetres * 1.0, "millimetres"),
        (np.ones((64, 48)), "orientation"),
        (np.ones((90, 160)), "another aspect ratio"),
        (np.full((8, 8), 6000.0), "classified as sky"),
        (np.ones((20, 3)), "as points"),
        (-np.arange(1.0, 65).reshape(8, 8), "negative"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_measurements(SIZE, sensor_depth=bad)


def test_array_file_loads_as_points_or_map(tmp_path):
    def read_array(array):
        np.save(tmp_path / "a.npy", array)
        return load_measurements(SIZE, tmp_path / "a.npy")

    assert read_array(np.array(POINTS)).values.tolist() == POINTS
    assert [read_array(np.full(shape, 2.0)).count for shape in [(8, 8), (192, 256)]] == [64, 192 * 256]
    for shape, cause in [((360, 640), "aspect ratio"), ((256, 192), "orientation"), ((3, 3), "could be")]:
        with pytest.raises(InputError, match=cause):
            read_array(np.full(shape, 2.0))


def test_depth_file_inherits_photo_orientation(tmp_path):
    def read_map(orientation, size):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
        return load_measurements(size, tmp_path / "a.npy", photo=tmp_path / "a.jpg").values

    stored = np.arange(2.0, 50).reshape(6, 8)
    np.save(tmp_path / "a.npy", stored)
    np.testing.assert_array_equal(read_map(6, (64, 48)), np.rot90(stored, -1))
    with pytest.raises(InputError, match="ambiguous orientation"):
        read_map(3, (48, 64))


def test_ray_distances_convert_to_axial_depth():
    corner = np.sqrt(1 + (319.5 / 320) ** 2 + (239.5 / 320) ** 2)
    points = load_measurements(SIZE, [[319.5, 239.5, 2], [0, 0, 2 * corner]])
    assert points.convert_to_axial_depth(SIZE, FieldOfView(90)).values[:, 2] == pytest.approx([2, 2])
    halves = load_measurements(SIZE, sensor_depth=[[0, np.hypot(2, 1)]])
    assert halves.convert_to_axial_depth(SIZE, FieldOfView(90)).values[0] == pytest.approx([0, 2])
