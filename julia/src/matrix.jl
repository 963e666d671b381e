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

# Finalizers run in any order at exit, and a later one may still use the matrix.
function destroy(handle::Handle)
    @ccall libspmul.spmul_sparse_destroy(handle.pointer::Ptr{Cvoid})::Cvoid
    handle.pointer = C_NULL
end

# Precompiling and packages such as JLD2 store an object's fields, with null for each pointer.
function Base.unsafe_convert(::Type{Ptr{Cvoid}}, handle::Handle)
    handle.pointer == C_NULL || return handle.pointer
    throw(ArgumentError("this SparseMatrix was finalized, or made in another process; store sparse(A) in its place"))
end

"Another handle on the same entries. The library frees them with the last one."
view_of(handle::Handle, operation) = Handle() do made
    @ccall libspmul.spmul_sparse_view(handle::Ptr{Cvoid}, operation::Int32, made::Ref{Ptr{Cvoid}})::Int32
end

# A copy of the fields would have the pointer but no finalizer, and would dangle once the original is collected.
Base.deepcopy_internal(handle::Handle, seen::IdDict) = get!(() -> view_of(handle, AS_IS), seen, handle)::Handle

"""
    SparseMatrix(A::AbstractMatrix)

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
SparseMatrix(A::Adjoint{<:Any,<:AbstractMatrix}) = SparseMatrix(parent(A))'
SparseMatrix(A::Transpose{<:Any,<:AbstractMatrix}) = transpose(SparseMatrix(parent(A)))
SparseMatrix(A::AbstractMatrix) = SparseMatrix(SparseMatrixCSC(sparse(A)))
SparseMatrix(A::SparseMatrix) = A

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

viewed(A::SparseMatrix{T}, operation, dims) where {T} = SparseMatrix{T}(view_of(A.handle, operation), dims, A.model)

Base.copy(A::SparseMatrix) = viewed(A, AS_IS, size(A))
Base.transpose(A::SparseMatrix) = viewed(A, TRANSPOSE, reverse(size(A)))
Base.adjoint(A::SparseMatrix) = viewed(A, ADJOINT, reverse(size(A)))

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

# A pointer means nothing in another process, so the entries travel.
function Serialization.serialize(stream::AbstractSerializer, A::SparseMatrix)
    Serialization.serialize_type(stream, typeof(A))
    serialize(stream, sparse(A))
end

Serialization.deserialize(stream::AbstractSerializer, ::Type{<:SparseMatrix}) = SparseMatrix(deserialize(stream))
