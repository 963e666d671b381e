"""
Sparse matrix products of every element type, by the spmul library.

The environment variable `SPMUL_LIBRARY` gives the path of `libspmul.so.0`, if the loader would not find it.
"""
module Spmul

using LinearAlgebra
using Serialization
using SparseArrays

export SparseMatrix, SpmulError

include("abi.jl")
include("memory.jl")
include("matrix.jl")
include("products.jl")
include("sums.jl")

function __init__()
    global libspmul = get(ENV, "SPMUL_LIBRARY", "libspmul.so.0")
end

end
