import io

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sigmadepth.data.validation.duplicates import (
    compare_neighbours,
    compute_signature,
    find_copies,
    find_near_duplicates,
)


def reencode_image(image, size, quality):
    file = io.BytesIO()
    Image.fromarray(image).resize(size).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def test_signature_layout_is_stable():
    image = np.zeros((20, 28, 3), np.uint8)
    image[:10], image[10:, :14] = 200, (255, 0, 0)
    luma = [200] * 32 + ([76] * 4 + [0] * 4) * 4
    blue, red = ([128] * 8 + [value, value, 128, 128] * 2 for value in (84, 255))
    assert list(compute_signature(image)) == luma + blue + red


@pytest.mark.parametrize(("size", "quality"), [((256, 96), 40), ((101, 38), 90), ((224, 224), 75)])
def test_find_copies_matches_resized_jpeg(panorama, size, quality):
    known = [compute_signature(panorama(seed)) for seed in range(20)]
    copies = [compute_signature(reencode_image(panorama(seed), size, quality)) for seed in (7, 20, 0)]
    assert find_copies(copies, known) == [7, None, 0]
    assert find_copies(known + copies, known + copies, earlier_only=True) == [None] * 20 + [7, None, 0]


def test_find_copies_ignores_other_views(panorama):
    image = panorama(0)
    others = [image[:, 3:131], image[:, 127::-1], image[:, :128, ::-1]]
    assert (
        find_copies(list(map(compute_signature, others)), [compute_signature(image[:, :128])]) == [None] * 3
    )


def test_low_contrast_images_match_only_themselves(panorama):
    dark = [compute_signature(panorama(seed) // 64) for seed in range(3)]
    assert find_copies(dark, dark[:1]) == [0, None, None]
    assert find_near_duplicates(dark + dark).shape == (0, 2)


def test_near_duplicates_connect_frames_of_each_video(panorama):
    frames = [
        compute_signature(panorama(seed)[:, left : left + 128])
        for seed in range(5)
        for left in range(0, 60, 2)
    ]
    order = np.random.default_rng(0).permutation(len(frames))
    links = find_near_duplicates([frames[index] for index in order])
    assert (links[:, 0] < links[:, 1]).all()
    first, second = order[links].T
    assert (first // 30 == second // 30).all()
    assert connected_components(coo_array((np.ones(len(links)), (first, second)), (150, 150)))[0] == 5


def test_near_duplicate_link_count_is_linear(panorama):
    links = find_near_duplicates([compute_signature(panorama(0))] * 200)
    assert len(links) <= 5 * 200
    assert connected_components(coo_array((np.ones(len(links)), tuple(links.T)), (200, 200)))[0] == 1


def test_compare_neighbours_detects_shuffling(panorama):
    series = [
        compute_signature(panorama(seed)[:, left : left + 128]) for seed in range(100) for left in (0, 10, 20)
    ]
    shuffled = [series[index] for index in np.random.default_rng(0).permutation(300)]
    assert [compare_neighbours(part)[1] for part in (series, shuffled, shuffled[:50])] == [False, True, False]


def test_empty_inputs_give_empty_results(panorama):
    single = [compute_signature(panorama(0))]
    assert (find_copies([], single), find_copies(single, []), find_copies([], [])) == ([], [None], [])
    assert find_near_duplicates([]).shape == find_near_duplicates(single).shape == (0, 2)
