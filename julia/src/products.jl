const Flipped{A} = Union{Adjoint{<:Any,<:A},Transpose{<:Any,<:A}}
const Factor = Union{SparseMatrix,AbstractVecOrMat}
const Banded = Union{Diagonal,Bidiagonal,Tridiagonal,SymTridiagonal}

"`issparse` is false for the banded types and for their wrappers, though a dense copy of one takes n² elements."
is_banded(::Banded) = true
is_banded(x::AbstractArray) = parent(x) !== x && is_banded(parent(x))

"What the library can read: a SparseMatrix, or a strided array that may be flipped. Anything else is copied."
readable(x::Union{SparseMatrix,StridedVecOrMat,Flipped{StridedVecOrMat}}) = x
readable(x::AbstractMatrix) = issparse(x) || is_banded(x) ? SparseMatrix(x) : Matrix(x)
readable(x::AbstractVector) = Vector(x)

"Calls `body` with the `spmul_operand` of a readable `x`, whose memory stays in place until then."
function with_operand(body, x::SparseMatrix)
    return GC.@preserve x body(Operand(Base.unsafe_convert(Ptr{Cvoid}, x.handle), C_NULL, AS_IS))
end

with_operand(body, x::Adjoint) = with_operand(body, parent(x), ADJOINT)
with_operand(body, x::Transpose) = with_operand(body, parent(x), TRANSPOSE)
with_operand(body, ::Nothing) = body(Operand(C_NULL, C_NULL, AS_IS))

function with_operand(body, x::StridedVecOrMat, operation=AS_IS)
    dense = Ref(dense_view(x))
    return GC.@preserve x dense body(Operand(C_NULL, Base.unsafe_convert(Ptr{Dense}, dense), operation))
end

"As in Julia's own products, Bool counts, and an integer times a Float32 is a Float32."
function product_type(A, B)
    foreach(type_code, (eltype(A), eltype(B)))
    term = zero(eltype(A)) * zero(eltype(B))
    return typeof(term + term)
end

"`x` in the widest type of its kind, or as an integer if the product is one and `x` is whole."
function widest(x::Number, T::Type)
    T <: Integer && isinteger(x) && return Integer(x) % Int64
    return isreal(x) ? Float64(real(x)) : ComplexF64(x)
end

scalar(x::Ref{T}) where {T} = Scalar(Base.unsafe_convert(Ptr{T}, x), type_code(T))

model_of(A, B) = (A isa SparseMatrix ? A : B).model

"Calls `call(a, b, options)` for α A B + β C, computed in `T`."
function with_product(call, A, B, C, α, β, T; result=T)
    if size(A, 2) != size(B, 1)
        throw(DimensionMismatch("A has size $(size(A)) and B has size $(size(B))"))
    end
    alpha, beta, stream = Ref(widest(α, T)), Ref(widest(β, T)), current_stream(model_of(A, B))
    GC.@preserve alpha beta with_operand(A) do a
        with_operand(B) do b
            with_operand(C) do c
                types = type_code(T), type_code(result)
                call(a, b, GeneralOptions(sizeof(GeneralOptions), scalar(alpha), scalar(beta), c, types..., 0, stream))
            end
        end
    end
end

function sparse_product(A, B, C, α, β, T; result=T)
    handle = with_product(A, B, C, α, β, T; result) do a, b, options
        Handle() do made
            @ccall libspmul.spmul_general_multiply_to_sparse(
                a::Ref{Operand}, b::Ref{Operand}, options::Ref{GeneralOptions}, made::Ref{Ptr{Cvoid}}
            )::Int32
        end
    end
    return SparseMatrix{result}(handle, (size(A, 1), size(B, 2)), model_of(A, B))
end

"Julia sums in the output's type, where that is wider."
function compute_type(C, A, B)
    if (size(C, 1), size(C, 2)) != (size(A, 1), size(B, 2))
        throw(DimensionMismatch("C has size $(size(C)), but the factors have sizes $(size(A)) and $(size(B))"))
    end
    return promote_type(product_type(A, B), eltype(C))
end

"""
The type to make a result in before it goes into `C`. The library would wrap an integer that `C` cannot hold, whereas
Julia's conversion throws an `InexactError`.
"""
function result_type(C, A, B, α, β)
    T, P = eltype(C), product_type(A, B)
    T <: Integer && P <: Integer || return T
    is_scaled = !all(in((0, 1)), (α, β))
    fits = typemin(T) <= typemin(P) && typemax(P) <= typemax(T) && !(is_scaled && sizeof(T) < 8)
    return fits ? T : promote_type(P, Int64)
end

function multiply!(C::StridedVecOrMat, A, B, α, β)
    if (R = result_type(C, A, B, α, β)) != eltype(C)
        return copyto!(C, eltype(C).(multiply!(iszero(β) ? similar(C, R) : R.(C), A, B, α, β)))
    end
    with_product(A, B, nothing, α, β, compute_type(C, A, B)) do a, b, options
        GC.@preserve C check(@ccall libspmul.spmul_general_multiply(
            a::Ref{Operand}, b::Ref{Operand}, dense_view(C)::Ref{Dense}, options::Ref{GeneralOptions}
        )::Int32)
    end
    return C
end

function multiply!(C::AbstractSparseMatrix, A, B, α, β)
    addend = iszero(β) ? nothing : SparseMatrix(C)
    T, result = compute_type(C, A, B), result_type(C, A, B, α, β)
    replace_contents!(C, sparse_product(A, B, addend, α, β, result == eltype(C) ? T : result; result))
    return C
end

function multiply!(C, A, B, α, β)
    throw(ArgumentError("C is a $(typeof(C)); expected a strided array or a CSC matrix"))
end

replace_contents!(C::SparseMatrixCSC{T,Ti}, D::SparseMatrix) where {T,Ti} = copy!(C, SparseMatrixCSC{T,Ti}(sparse(D)))

multiply(A::SparseMatrix, B::SparseMatrix) = sparse_product(A, B, nothing, true, false, product_type(A, B))

function multiply(A, B)
    dims = B isa AbstractVector ? (size(A, 1),) : (size(A, 1), size(B, 2))
    return multiply!(similar(model_of(A, B), product_type(A, B), dims), A, B, true, false)
end

Base.:*(A::SparseMatrix, B::Factor) = multiply(A, readable(B))
Base.:*(A::AbstractMatrix, B::SparseMatrix) = multiply(readable(A), B)
Base.:*(A::SparseMatrix, J::UniformScaling) = A * J(size(A, 2))
Base.:*(J::UniformScaling, B::SparseMatrix) = J(size(B, 1)) * B
Base.:*(x::Adjoint{<:Any,<:AbstractVector}, B::SparseMatrix) = (B' * parent(x))'
Base.:*(x::Transpose{<:Any,<:AbstractVector}, B::SparseMatrix) = transpose(transpose(B) * parent(x))

function LinearAlgebra.mul!(C::AbstractVecOrMat, A::SparseMatrix, B::Factor, α::Number, β::Number)
    return multiply!(C, A, readable(B), α, β)
end

function LinearAlgebra.mul!(C::AbstractMatrix, A::AbstractMatrix, B::SparseMatrix, α::Number, β::Number)
    return multiply!(C, readable(A), B, α, β)
end
