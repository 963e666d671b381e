"Owns an `spmul_sparse`."
mutable struct Handle
    pointer::Ptr{Cvoid}

    "`make` is given the place for the pointer, and returns a status."
    function Handle(make::Function)
        made = Ref(C_NULL)
        check(make(made))
        return finalizer(destroy, new(made[]))
    end
end

destroy(handle::Handle) = @ccall libspmul.spmul_sparse_destroy(handle.pointer::Ptr{Cvoid})::Cvoid

Base.unsafe_convert(::Type{Ptr{Cvoid}}, handle::Handle) = handle.pointer

"""
    SparseMatrix(A::SparseMatrixCSC)

A copy of `A` for `*` and `mul!`, which never changes and keeps what its first products work out. `A'` and
`transpose(A)` share its entries, and `sparse` gives them back. With CUDA.jl loaded, `A` may be a `CuSparseMatrixCSC`.
"""
struct SparseMatrix{T,V<:DenseVector}
    handle::Handle
    dims::Dims{2}
    model::V  # an empty vector, for making arrays of its kind
end

SparseMatrix{T}(handle, dims, model::V) where {T,V} = SparseMatrix{T,V}(handle, dims, model)

function from_csc(dims, entries, colptr, rowval, nzval)
    if !(eltype(colptr) in (Int32, Int64))
        colptr, rowval = Int64.(colptr), Int64.(rowval)
    end
    handle = GC.@preserve colptr rowval nzval Handle() do made
        arrays, options = csc_view(dims, entries, colptr, rowval, nzval), SparseOptions(current_stream(nzval))
        @ccall libspmul.spmul_sparse_create(
            arrays::Ref{SparseArraysView}, options::Ref{SparseOptions}, made::Ref{Ptr{Cvoid}}
        )::Int32
    end
    return SparseMatrix{eltype(nzval)}(handle, dims, similar(nzval, UInt8, 0))
end

SparseMatrix(A::SparseMatrixCSC) = from_csc(size(A), nnz(A), A.colptr, rowvals(A), nonzeros(A))

Base.size(A::SparseMatrix) = A.dims
Base.size(A::SparseMatrix, axis::Integer) = axis > 2 ? 1 : A.dims[axis]
Base.eltype(::Type{<:SparseMatrix{T}}) where {T} = T

function SparseArrays.nnz(A::SparseMatrix)
    info = Ref(SparseInfo())
    check(@ccall libspmul.spmul_sparse_get_info(A.handle::Ptr{Cvoid}, info::Ref{SparseInfo})::Int32)
    return info[].entries
end

function Base.show(io::IO, A::SparseMatrix{T}) where {T}
    print(io, join(size(A), "×"), " SparseMatrix{", T, "} with ", nnz(A), " stored entries")
end

function flipped(A::SparseMatrix{T}, operation) where {T}
    handle = Handle() do made
        @ccall libspmul.spmul_sparse_view(A.handle::Ptr{Cvoid}, operation::Int32, made::Ref{Ptr{Cvoid}})::Int32
    end
    return SparseMatrix{T}(handle, reverse(size(A)), A.model)
end

Base.transpose(A::SparseMatrix) = flipped(A, TRANSPOSE)
Base.adjoint(A::SparseMatrix) = flipped(A, ADJOINT)

"New vectors with the CSC form of `A`."
function csc_vectors(A::SparseMatrix{T}, Ti::Type) where {T}
    entries = nnz(A)
    colptr, rowval = similar(A.model, Ti, size(A, 2) + 1), similar(A.model, Ti, entries)
    nzval = similar(A.model, T, entries)
    GC.@preserve colptr rowval nzval begin
        arrays = csc_view(size(A), entries, colptr, rowval, nzval)
        check(@ccall libspmul.spmul_sparse_export(
            A.handle::Ptr{Cvoid}, arrays::Ref{SparseArraysView}, current_stream(A.model)::Ptr{Cvoid}
        )::Int32)
    end
    return colptr, rowval, nzval
end

SparseArrays.sparse(A::SparseMatrix) = csc_matrix(size(A), csc_vectors(A, index_type(A.model, nnz(A)))...)

Base.Matrix(A::SparseMatrix) = Matrix(SparseMatrixCSC(size(A)..., map(Vector, csc_vectors(A, Int))...))
