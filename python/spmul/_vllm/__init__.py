"""The plug-in through which vLLM serves packed model folders. vLLM finds `register` as an entry point."""

import functools
import logging

from spmul._io.model_folder import METHOD
from spmul._vllm.versions import misfit


@functools.cache
def register() -> None:
    """Every process of vLLM calls this, whatever model it serves, so it never raises."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from spmul._vllm.config import SpmulConfig

        register_quantization_config(METHOD)(SpmulConfig)
    except Exception as error:
        logging.getLogger("spmul").warning("%s", misfit(error))
