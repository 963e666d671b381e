"""PyTorch layers on 2:4 weights. Importing this module registers the operators in `torch.ops.spmul`."""

from torch.nn.modules.module import register_module_module_registration_hook as _register

from spmul.torch._experts import SparseExperts
from spmul.torch._layer import SparseLinear
from spmul.torch._model_files import load_model, save_model
from spmul.torch._parallel import ColumnParallelLinear, RowParallelLinear
from spmul.torch._peft import note_parent as _note_parent
from spmul.torch._sparsify import LayerReport, Report, sparsify
from spmul.torch._stacked_layer import StackedLinear

_register(_note_parent)

__all__ = [
    "ColumnParallelLinear",
    "LayerReport",
    "Report",
    "RowParallelLinear",
    "SparseExperts",
    "SparseLinear",
    "StackedLinear",
    "load_model",
    "save_model",
    "sparsify",
]
