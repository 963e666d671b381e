"""What lets transformers load, save and train models with 2:4 layers."""

from spmul.models._plugin import quantizer, saving, training, version_1


def register() -> None:
    """A model that has no 2:4 layer loads, saves and trains as it did before."""
    quantizer.register()
    version_1.register()
    saving.register()
    training.register()
