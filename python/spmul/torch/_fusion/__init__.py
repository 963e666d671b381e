"""Has `torch.compile` move the work around a packed layer into its kernel.

This is a pass over Inductor's graph of ATen operators, which holds all that the model does, its hooks, adapters and
dropout too, and what its backward pass saves. A step is fused only if nothing else reads the values in between.
"""

from spmul._core.modules import importing, untraced


@untraced
def install() -> bool:
    """A layer calls this as it is traced, so a program that compiles none never imports or configures Inductor."""
    with importing:
        from spmul.torch._fusion.rewriting import FusionPass

    FusionPass.install()
    return True
