# The structs and constants of spmul/base.h and spmul/general.h.

libspmul::String = ""

"A call that the library refused or could not finish. `status` is an `spmul_status`."
struct SpmulError <: Exception
    status::Int32
    message::String
end

Base.showerror(io::IO, error::SpmulError) = print(io, "SpmulError: ", error.message)

function check(status::Int32)
    status == 0 && return nothing
    throw(SpmulError(status, unsafe_string(@ccall libspmul.spmul_last_error()::Cstring)))
end

const TYPE_CODES = Dict{Type,Int32}(
    Bool => 1, Int8 => 2, Int16 => 3, Int32 => 4, Int64 => 5, UInt8 => 6, UInt16 => 7, UInt32 => 8, UInt64 => 9,
    Float16 => 12, Float32 => 14, Float64 => 15, ComplexF32 => 16, ComplexF64 => 17,
)

type_code(T::Type) = get(TYPE_CODES, T) do
    throw(ArgumentError("spmul has no elements of $T; expected Bool, or an integer, float or complex type of C"))
end

const CSC = Int32(2)
const AS_IS, TRANSPOSE, ADJOINT = Int32(0), Int32(1), Int32(3)

struct Device
    kind::Int32
    index::Int32
end

struct Dense
    data::Ptr{Cvoid}
    bytes::Csize_t
    type::Int32
    device::Device
    rows::Int64
    cols::Int64
    row_stride::Int64
    col_stride::Int64
    batches::Int64
    batch_stride::Int64
end

struct Span
    data::Ptr{Cvoid}
    bytes::Csize_t
end

struct SparseArraysView
    layout::Int32
    type::Int32
    index_type::Int32
    index_base::Int32
    device::Device
    rows::Int64
    cols::Int64
    entries::Int64
    row_indices::Span
    col_indices::Span
    values::Span
end

struct SparseOptions
    struct_size::Csize_t
    stream::Ptr{Cvoid}
    allocator::NTuple{3,Ptr{Cvoid}}
end

SparseOptions(stream) = SparseOptions(sizeof(SparseOptions), stream, (C_NULL, C_NULL, C_NULL))

struct SparseInfo
    struct_size::Csize_t
    rows::Int64
    cols::Int64
    entries::Int64
    bytes::Csize_t
    type::Int32
    layout::Int32
    device::Device
end

SparseInfo() = SparseInfo(sizeof(SparseInfo), 0, 0, 0, 0, 0, 0, Device(0, 0))

struct Operand
    sparse::Ptr{Cvoid}
    dense::Ptr{Dense}
    operation::Int32
end

struct Scalar
    value::Ptr{Cvoid}
    type::Int32
end

struct GeneralOptions
    struct_size::Csize_t
    alpha::Scalar
    beta::Scalar
    c::Operand
    compute_type::Int32
    result_type::Int32
    scratch_bytes::Csize_t
    stream::Ptr{Cvoid}
end

struct AddOptions
    struct_size::Csize_t
    alpha::Scalar
    beta::Scalar
    result_type::Int32
    stream::Ptr{Cvoid}
end
