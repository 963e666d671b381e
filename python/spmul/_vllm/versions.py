"""The releases of vLLM that the plug-in fits."""

import re

from spmul._core.errors import MissingExtraError

OLDEST, NEWEST = (0, 26), (0, 36)
"""A later release is tried too, and refused only if its interface has changed."""


def _installed() -> str:
    import vllm

    return str(vllm.__version__)


def misfit(cause: object) -> MissingExtraError:
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    return MissingExtraError(
        f"spmul cannot serve packed models in vLLM {_installed()} ({cause}). It fits vLLM {oldest} to {newest}: "
        f"pip install 'vllm>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}'. Other models are not affected",
        name="vllm",
    )


def require_recent() -> None:
    """A build from a checkout with no tags calls itself "dev" or "0.1.dev", which says nothing of its age."""
    found = re.match(r"(?!0\.1\.dev)(\d+)\.(\d+)", _installed())
    if found and (int(found[1]), int(found[2])) < OLDEST:
        raise misfit("it is too old")
