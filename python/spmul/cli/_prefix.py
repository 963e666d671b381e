"""`spmul prefix`."""

from spmul.compat._addresses import LIBRARY_FOLDER


def prefix() -> None:
    """Print the folder that has the C and C++ headers, the library and its CMake package."""
    print(LIBRARY_FOLDER.parent)
