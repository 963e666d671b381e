# Multiples and sums, with the types that Julia's own matrices give.

"α A + β B as a matrix of `T`, where B may be `nothing`."
function combination(α, A::SparseMatrix, β, B, T)
    alpha, beta = Ref(widest(α, T)), Ref(widest(β, T))
    other = B === nothing ? C_NULL : B.handle
    handle = GC.@preserve alpha beta Handle() do made
        options = AddOptions(sizeof(AddOptions), scalar(alpha), scalar(beta), type_code(T), current_stream(A.model))
        @ccall libspmul.spmul_sparse_add(
            A.handle::Ptr{Cvoid}, other::Ptr{Cvoid}, options::Ref{AddOptions}, made::Ref{Ptr{Cvoid}}
        )::Int32
    end
    return SparseMatrix{T}(handle, size(A), A.model)
end

function signed_sum(A, sign, B)
    size(A) == size(B) || throw(DimensionMismatch("A has size $(size(A)) and B has size $(size(B))"))
    A, B = readable(A), readable(B)
    if !(A isa SparseMatrix && B isa SparseMatrix)
        return sign > 0 ? Matrix(A) + Matrix(B) : Matrix(A) - Matrix(B)
    end
    return combination(1, A, sign, B, typeof(zero(eltype(A)) + zero(eltype(B))))
end

for (operator, sign) in ((:+, 1), (:-, -1))
    @eval begin
        Base.$operator(A::SparseMatrix, B::Union{SparseMatrix,AbstractMatrix}) = signed_sum(A, $sign, B)
        Base.$operator(A::AbstractMatrix, B::SparseMatrix) = signed_sum(A, $sign, B)
        Base.$operator(A::SparseMatrix, J::UniformScaling) = signed_sum(A, $sign, J(LinearAlgebra.checksquare(A)))
        Base.$operator(J::UniformScaling, B::SparseMatrix) = signed_sum(J(LinearAlgebra.checksquare(B)), $sign, B)
    end
end

Base.:*(α::Number, A::SparseMatrix) = combination(α, A, 0, nothing, typeof(α * zero(eltype(A))))
Base.:*(A::SparseMatrix, α::Number) = α * A
Base.:-(A::SparseMatrix) = combination(-1, A, 0, nothing, typeof(-zero(eltype(A))))

# Multiplying by the inverse would round twice.
Base.:/(A::SparseMatrix, α::Number) = SparseMatrix(sparse(A) / α)

function Base.sum(A::SparseMatrix{T}; dims=:) where {T}
    dims isa Colon && return sum(sum(A; dims=2))
    dims in (1, 2) || throw(ArgumentError("dims is $dims; expected 1 or 2"))
    units = fill!(similar(A.model, typeof(Base.add_sum(zero(T), zero(T))), size(A, dims)), 1)
    return dims == 1 ? reshape(transpose(A) * units, 1, :) : reshape(A * units, :, 1)
end
