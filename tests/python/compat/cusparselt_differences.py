"""Where the drop-in differs from NVIDIA's library on purpose. docs/cusparselt.md gives the same list in words."""

import json
import re

from cusparselt_client import INVALID_VALUE, NOT_SUPPORTED

WORKS = "works"

# Our answer to each question or product whose name matches.
_OURS = {
    # We need no scratch.
    r"call-SpMMACompress2?-scratch-null": 0,
    # NVIDIA's library crashes.
    r"call-(Destroy-handle-null|MatmulGetWorkspace-plan-.*)": INVALID_VALUE,
    r"call-SpMMA(Prune2?-(in|out)put|Compress2?-output)-misaligned": INVALID_VALUE,
    r"call-(SpMMAPruneCheck2?-input-misaligned|SpMMACompress2-matrix-dense)": 0,
    r"call-(MatDescriptor|MatmulAlgSelection)Destroy-.*-destroyed": 0,
    r"plan-d-(one-batch|two-batches)": ["MatmulDescriptorInit", INVALID_VALUE],
    # We refuse at once what we could not compute.
    r"matrix-(e2m1-dense-.*|of-2147483648x16)": ["DenseDescriptorInit", NOT_SUPPORTED],
    r"matrix-e2m1-structured-.*": ["StructuredDescriptorInit", NOT_SUPPORTED],
    r"plan-block-scale-.*|attribute-.*_scale_mode-[23]": ["MatmulDescSetAttribute", NOT_SUPPORTED],
    r"attribute-.*_scale_mode-(-1|6|7|1000)": ["MatmulDescSetAttribute", INVALID_VALUE],
    r"scale-d-[^w]*": ["MatmulPlanInit", NOT_SUPPORTED],
    # NVIDIA's library has these for some types or cards only, or cannot read them back.
    r"attribute-bf16-(gelu|gelu_scaling|alpha_vector|beta_vector)-(-?\d+)": WORKS,
    r"attribute-.*-(split_k-[1-9]\d*|split_k_mode-[36]|split_k_buffers-\d+)": WORKS,
    r"attribute-.*-(sparse_matrix-.*|config_max_id-default)": WORKS,
    r"(epilogue|batch)-.*(gelu|vector).*": WORKS,
}

# NVIDIA's library ignores scalar scales on Hopper, steps through C by D's batch stride, and in its descriptor form
# compresses only the first batch.
_NVIDIA_MAY_BE_WRONG = r"scale-[abc]-[^w]*|batch-.*-(shared-c|by-descriptor)"


def may_be_wrong_with_nvidia(name):
    return re.fullmatch(_NVIDIA_MAY_BE_WRONG, name) is not None


def _status(answer):
    """A result of any kind as WORKS, and a failure as it would come out of JSON."""
    return WORKS if isinstance(answer, dict) or answer == WORKS else json.loads(json.dumps(answer))


def agrees(name, ours, nvidias):
    """Whether our answer is NVIDIA's, or the one listed above. Attributes must have equal values too."""
    for pattern, expected in _OURS.items():
        if re.fullmatch(pattern, name):
            return _status(ours) == expected
    return ours == nvidias if isinstance(nvidias, dict) and "value" in nvidias else _status(ours) == _status(nvidias)
