# NOT RUN. This is written against the source of CUDA.jl 6.3. The C calls that it leads to are tested on a GPU by
# tests/cpp/cuda/general/cuda_jl_calls.c.
#
# Taking a CuArray's pointer orders the task's stream after the array's last use, so every call goes on that stream.
module SpmulCUDAExt

using CUDA
using Spmul

const CuSparseMatrixCSC = (isdefined(CUDA, :cuSPARSE) ? CUDA.cuSPARSE : CUDA.CUSPARSE).CuSparseMatrixCSC

Spmul.device_of(x::CuArray) = Spmul.Device(1, CUDA.deviceid(CUDA.device(x)))

function Spmul.current_stream(x::CuArray)
    if CUDA.device(x) != CUDA.device()
        throw(ArgumentError("the matrix is on $(CUDA.device(x)), but the task is on $(CUDA.device())"))
    end
    return Ptr{Cvoid}(CUDA.stream().handle)
end

function Spmul.csc_matrix(dims, colptr::CuVector{Ti}, rowval, nzval::CuVector{T}) where {T,Ti}
    return CuSparseMatrixCSC{T,Ti}(colptr, rowval, nzval, dims)
end

Spmul.index_type(::CuVector, entries) = entries < typemax(Int32) ? Int32 : Int64

Spmul.SparseMatrix(A::CuSparseMatrixCSC) = Spmul.from_csc(size(A), A.nnz, A.colPtr, A.rowVal, A.nzVal)

function Spmul.replace_contents!(C::CuSparseMatrixCSC{T,Ti}, D::SparseMatrix) where {T,Ti}
    colptr, rowval, nzval = Spmul.csc_vectors(D, Ti)
    C.colPtr, C.rowVal, C.nzVal = colptr, rowval, convert(CuVector{T}, nzval)
    C.nnz = length(C.nzVal)
    return C
end

end
