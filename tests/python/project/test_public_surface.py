"""What has been released keeps working: the recorded surface may grow, and may not change."""

import surface


def test_the_surface_is_as_recorded():
    recorded, current = set(surface.RECORD.read_text().splitlines()), surface.current()
    assert {line.split()[0] for line in recorded} == {"symbol", "c", "python", "command"}
    assert sorted(recorded - current) == []
    assert sorted(current - recorded) == [], "these are new; if they are meant to be public, run `make surface`"
