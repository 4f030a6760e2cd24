"""The network bandwidth that an instance type can keep up. The small sizes advertise a burst rate well above it."""

_SIZES = ("xlarge", "2xlarge", "4xlarge", "8xlarge", "12xlarge", "16xlarge", "24xlarge", "48xlarge")
_FAMILIES: dict[str, tuple[float, ...]] = {
    "g4dn": (5, 10, 20, 50, 50, 50),
    "g5": (2.5, 5, 10, 25, 40, 25, 50, 100),
    "g6": (2.5, 5, 10, 25, 40, 25, 50, 100),
    "g6e": (2.5, 5, 20, 25, 100, 35, 200, 400),
}

BASELINE_GBPS = {
    **{f"{family}.{size}": gbps for family, row in _FAMILIES.items() for size, gbps in zip(_SIZES, row, strict=False)},
    "g4dn.metal": 100,
    "p4d.24xlarge": 400,
    "p4de.24xlarge": 400,
    "p5.4xlarge": 100,
    "p5.48xlarge": 3200,
    "p5en.48xlarge": 3200,
}
