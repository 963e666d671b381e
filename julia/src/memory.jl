# Where an array lies. The extension for CUDA.jl adds methods to the first four functions.

device_of(::Array) = Device(0, 0)

current_stream(::Array) = C_NULL

"The CSC type that goes with these vectors."
csc_matrix(dims, colptr::Vector, rowval, nzval) = SparseMatrixCSC(dims..., colptr, rowval, nzval)

"The type of index that such a matrix usually has."
index_type(::Vector, entries) = Int

function device_of(x::AbstractArray)
    parent(x) === x && throw(ArgumentError("spmul cannot read the memory of a $(typeof(x))"))
    return device_of(parent(x))
end

address(x) = Ptr{Cvoid}(UInt(pointer(x)))

span(x) = Span(address(x), sizeof(eltype(x)) * length(x))

"A vector is one column."
function dense_view(x::StridedVecOrMat{T}) where {T}
    rows, cols = size(x, 1), size(x, 2)
    row_stride, col_stride = stride(x, 1), x isa AbstractVector ? 0 : stride(x, 2)
    reach = isempty(x) ? 0 : 1 + abs(row_stride) * (rows - 1) + abs(col_stride) * (cols - 1)
    return Dense(address(x), reach * sizeof(T), type_code(T), device_of(x), rows, cols, row_stride, col_stride, 1, 0)
end

function csc_view((rows, cols), entries, colptr::AbstractVector{Ti}, rowval::AbstractVector{Ti}, nzval) where {Ti}
    return SparseArraysView(
        CSC, type_code(eltype(nzval)), type_code(Ti), 1, device_of(nzval), rows, cols, entries,
        span(rowval), span(colptr), span(nzval),
    )
end
