"""A program that follows the manual keeps working, unless the changelog gives it an upgrade step."""

import pytest

import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_whatever_is_gone_has_an_upgrade_step(current):
    assert {line.split()[0] for line in surface.recorded()} == {"symbol", "c", "python", "command"}
    changelog = (surface.ROOT / "CHANGELOG.md").read_text()
    assert surface.unannounced(surface.recorded() - current, changelog) == []


def test_the_record_has_what_the_manual_shows_and_nothing_else(current):
    shown, kept = surface.shown(current), surface.recorded() & current
    assert sorted(shown - kept) == [], "the manual shows these; run `make surface`"
    assert sorted(kept - shown) == [], "the manual no longer shows these"


@pytest.mark.parametrize(
    ("fact", "names"),
    [
        ("python spmul.linear(bias) = None", "`linear(bias=)`"),
        ("python spmul.Plan.__init__ takes 1 by position", "`Plan`"),
        ("command spmul prune: --keep-dense = 0.0", "`spmul prune --keep-dense`"),
        ("c function spmul_status spmul_tune(const spmul_dense* x)", "`spmul_tune`"),
        ("c struct spmul_dense.rows: 8 bytes at 32", "`rows` of `spmul_dense`"),
        ("symbol libspmul.so.0: spmul_linear", "`spmul_linear`"),
    ],
)
def test_only_an_upgrade_step_that_names_a_removal_lets_it_pass(fact, names):
    assert surface.unannounced([fact], f"### Upgrading\n\n- `other` is gone.\n- {names} is gone.\n") == []
    assert surface.unannounced([fact], f"### Upgrading\n\n- `other` is gone.\n\n### Added\n\n- {names}\n") == [fact]
