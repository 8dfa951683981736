"""What a seed decides before its run: the settings, the data, and which faults may strike."""

from typing import NamedTuple

from resilient_loader.core.messages import SupervisorOptions

# These strike at once, wherever their victim happens to be.
SUDDEN = (
    "death",
    "stop",
    "unkillable",
    "outage",
    "template death",
    "template stop",
    "supervisor loss",
    "reopening",
    "trainer pause",
)
# These are armed, and strike the next time that their place is reached.
LURKING = (
    "hang",
    "hang at start-up",
    "transient error",
    "error at start-up",
    "unretryable error",
    "final error",
    "bloat",
    "no segment",
    "worker cannot map",
    "trainer cannot map",
    "template failure",
    "template cannot start",
    "fork failure",
    "no socket",
)
BAD_RECORDS = ("raises OSError", "raises ValueError", "kills", "hangs")


class Scenario(NamedTuple):
    """Every lane reads the same records.

    Attributes:
        replay: What brings a worker back: "restore"; "forward" for a stream; "hidden" if only a
            trial shows that it takes a fast-forward; "random" if nothing reproduces a batch;
            "bookmark" for a stream that has them, and "wrong bookmark" if they do not work.
        bad: How each bad record fails, by its place.
        hopeless: Whether there are too many in a row to be told from an outage.
        outage: How every read fails during the one outage.
        cached: Whether records that were delivered can still be read in that outage.
        keeping: The chance that the trainer keeps a batch.
    """

    limits: SupervisorOptions
    lanes: int
    window: int
    records: int
    batch_size: int
    record_seconds: float
    growing: bool
    replay: str
    bad: dict[int, str]
    hopeless: bool
    outage: str
    cached: bool
    keeping: float
    faults: tuple[str, ...]
    fault_count: int


def draw_scenario(rng):
    replay = rng.choice(
        ("restore",) * 3 + ("forward", "hidden", "random", "bookmark", "wrong bookmark")
    )
    limits = SupervisorOptions(
        max_attempts=rng.choice((1, 2, 3, 4, 4, 4)),
        stall_timeout=rng.choice((2.0, 300.0)),
        startup_timeout=rng.choice((20.0, 600.0)),
        retry_for=rng.choice((0.0, 5.0, 120.0, 120.0)),
        skipping=replay in ("restore", "hidden", "random") and rng.random() < 0.5,
    )
    batch_size = rng.randint(1, 3)
    records = rng.choice((0, 2, 5, 8, 8, 12, 20)) * batch_size + rng.randrange(batch_size)
    bad, hopeless = _draw_bad_records(rng, records, limits.skipping)
    # A few kinds a run, so that each is met often enough to pile up.
    faults = [*rng.sample(SUDDEN, rng.randint(1, 3)), *rng.sample(LURKING, rng.randint(0, 3))]
    faults += rng.choice(([], ["death"], ["outage"], ["death", "transient error", "trainer pause"]))
    return Scenario(
        limits=limits,
        lanes=rng.choice((1, 1, 2, 3)),
        window=rng.randint(1, 3),
        records=records,
        batch_size=batch_size,
        record_seconds=rng.choice((0.002, 0.002, limits.stall_timeout / 4)),
        growing=rng.random() < 0.3,
        replay=replay,
        bad=bad,
        hopeless=hopeless,
        outage=rng.choice(("raises OSError", "raises OSError", "kills", "hangs")),
        cached=rng.random() < 0.65,
        keeping=rng.choice((0.0, 0.3, 1.0)),
        faults=tuple(faults),
        fault_count=rng.choice((0, 1, 3, 6, 12, 20)),
    )


def _draw_bad_records(rng, records, skipping):
    if not records or rng.random() > (0.6 if skipping else 0.1):
        return {}, False
    if records > 24 and rng.random() < 0.1:
        return dict.fromkeys(range(2, 22), rng.choice(BAD_RECORDS)), True
    first = rng.randrange(records)
    places = (first, *rng.sample(range(first + 1, first + 4), rng.randint(0, 2)))
    return {place: rng.choice(BAD_RECORDS) for place in places if place < records}, False
