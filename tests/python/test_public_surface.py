"""What has been released keeps working: the recorded surface may grow, and may not change."""

import surface


def test_nothing_recorded_was_removed_or_changed():
    recorded = set(surface.RECORD.read_text().splitlines())
    assert {line.split()[0] for line in recorded} == {"symbol", "c", "python", "command"}
    assert sorted(recorded - surface.current()) == []
