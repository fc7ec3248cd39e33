"""Map room names to the groups that experts are trained on."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

type Groups = dict[str, list[str]]
WILDCARD = "*"

# Each group has the Places365 classes from the paper's Appendix A, followed by NYU's room names.
# The paper lists the classes of "remaining" one by one, whereas here it takes every other name.
_APPENDIX_A = {
    "sleeping": "bedroom dorm_room hotel_room youth_hostel childs_room nursery berth alcove bedchamber",
    "living": "living_room television_room home_theater recreation_room playroom bow_window/indoor balcony/interior "
    "movie_theater/indoor music_studio porch patio reception corridor lobby entrance_hall courtyard "
    "foyer indoor_balcony reception_room student_lounge",
    "kitchen": "kitchen dining_room pantry galley wet_bar restaurant coffee_shop sushi_bar restaurant_kitchen "
    "ice_cream_parlor bakery/shop fastfood_restaurant dining_hall cafeteria "
    "cafe dinette office_kitchen",
    "work": "home_office office office_cubicles conference_room waiting_room computer_room library/indoor classroom "
    "kindergarden_classroom art_studio lecture_room chemistry_lab physics_laboratory biology_laboratory art_school "
    "computer_lab printer_room study study_room",
    "remaining": WILDCARD,
}
ROOM_GROUPS: Groups = {group: [group, *names.split()] for group, names in _APPENDIX_A.items()}


def normalize_room_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def create_group_lookup(groups: Groups) -> Callable[[str | None], str | None]:
    """Return a function from a category's name to its group, which ignores letter case and spacing."""
    table = {normalize_room_name(name): group for group, names in groups.items() for name in names}
    return lambda name: table.get(normalize_room_name(name), table.get(WILDCARD)) if name else None


def create_default_groups(names: Iterable[str | None], count: int) -> Groups:
    """Return `ROOM_GROUPS` if a third of the names are rooms, or else a group for each of the most frequent names."""
    counts = Counter(normalize_room_name(name) for name in names if name)
    rooms = sum(counts[name] for names in ROOM_GROUPS.values() for name in set(names))
    if 3 * rooms >= counts.total():
        return ROOM_GROUPS
    return {name: [name] for name, _ in counts.most_common(count)}
