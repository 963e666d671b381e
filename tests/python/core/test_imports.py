"""What `import spmul` brings in, and when."""

import subprocess
import sys

import torch

import spmul


def test_importing_spmul_imports_no_optional_package():
    program = (
        "import sys, spmul.cli; print(*{'torch', 'cupy', 'scipy', 'matplotlib', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_a_subpackage_is_imported_on_first_use(monkeypatch):
    monkeypatch.delitem(vars(spmul), "torch", raising=False)
    assert issubclass(spmul.torch.SparseLinear, torch.nn.Module)
    assert not hasattr(spmul, "jax")
