using LinearAlgebra
using Random
using Serialization
using SparseArrays
using Spmul
using Test

const TYPES = [
    Bool, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64, ComplexF32, ComplexF64,
]

Random.seed!(0)

"Small whole numbers, so that every sum is exact."
function random(T, dims...)
    values = T <: Complex ? complex.(rand(0:3, dims), rand(-3:3, dims)) : rand(0:(T == Bool ? 1 : 3), dims)
    return T.(values .* rand(0:1, dims))
end

wrapped(x) = SparseMatrix(sparse(x))
same(found, expected) = typeof(found) == typeof(expected) && found == expected

function serialized(x)
    buffer = IOBuffer()
    serialize(buffer, x)
    return deserialize(seekstart(buffer))
end

@testset "Spmul" begin
    @testset "$S times $T has Julia's type and value" for (S, T) in zip([TYPES; TYPES], [TYPES; reverse(TYPES)])
        x, y = random(S, 5, 7), random(T, 7, 4)
        expected = [sum(x[i, k] * y[k, j] for k in 1:7) for i in 1:5, j in 1:4]
        expected = Base.promote_op(LinearAlgebra.matprod, S, T).(expected)
        @test same(wrapped(x) * y, expected)
        @test same(wrapped(x) * y[:, 2], expected[:, 2])
        @test same(x * wrapped(y), expected)
        @test same(Matrix(wrapped(x) * wrapped(y)), expected)
    end

    @testset "integers wrap" begin
        @test same(wrapped(Int8[100 100]) * Int8[2, 1], Int8[44])
    end

    @testset "an integer matrix times floats" begin
        A, x = wrapped(Diagonal([1, 2, 3])), Float32[0.5; 1; 2;;]
        @test same(A * x, Float32[0.5; 2; 6;;])
        @test mul!(fill(NaN32, 3, 1), A, x) == [0.5; 2; 6;;]
    end

    @testset "the Bool identity, squared" begin
        A, C = SparseMatrix(sparse(true * I, 8000, 8000)), spzeros(Float32, Int32, 8000, 8000)
        @test same(sparse(A * A), sparse(1I, 8000, 8000))
        @test mul!(C, A, A) === C
        @test C == I && C.colptr[end] == 8001
    end

    @testset "flips, views and other kinds of array" begin
        x, y = random(ComplexF64, 6, 6), random(ComplexF64, 6, 6)
        A, v = wrapped(x), y[:, 1]
        for f in (identity, adjoint, transpose), g in (identity, adjoint, transpose)
            @test f(A) * g(y) == f(x) * g(y)
            @test g(y) * f(A) == g(y) * f(x)
            @test sparse(f(A) * g(sparse(y))) == f(x) * g(y)
        end
        @test same(v' * A, v' * x)
        @test same(transpose(v) * A, transpose(v) * x)
        for other in (view(y, 6:-1:1, 1:2:5), view(y, 2, :), 1:6, trues(6, 2), sparse(v))
            @test A * other == x * Array(other)
        end
        @test sparse(SparseMatrix(SparseMatrixCSC{ComplexF64,UInt16}(x))) == x
        @test wrapped(zeros(3, 0)) * zeros(0, 2) == zeros(3, 2)
    end

    @testset "mul! scales and adds" begin
        x, y, z = random(Int64, 4, 5), random(Int64, 5, 3), random(Int64, 4, 3)
        for (a, b) in ((wrapped(x), y), (x, wrapped(y)), (wrapped(x), wrapped(y))), C in (copy(z), sparse(z))
            @test mul!(C, a, b, 2.0, -3) == 2x * y - 3z
        end
        @test mul!(ComplexF64.(z), wrapped(x), y, im, 0.5) == im * x * y + 0.5z
        @test mul!([0], wrapped(Int8[100 100]), Int8[1, 1]) == [200]
    end

    @testset "later changes are not seen" begin
        source = sparse([1.0 2])
        A = SparseMatrix(source)
        nonzeros(source) .= 0
        flipped = A'
        A = nothing
        GC.gc()
        @test Matrix(flipped) == [1; 2;;]
        @test repr(flipped) == "2×1 SparseMatrix{Float64} with 2 stored entries"
    end

    @testset "a narrow output throws, and is left as it was" begin
        A = wrapped([100 100])
        for C in (Int8[7;;], sparse(Int8[7;;]))
            @test_throws InexactError mul!(C, A, [1; 1;;])
            @test_throws InexactError mul!(C, wrapped(Int8[1 1]), Int8[1; 1;;], 100, 0)
            @test mul!(C, A, [2; -1;;], 1, 1) == [107;;]
        end
        @test_throws InexactError mul!(UInt64[0], A, [1, -2])
    end

    @testset "$(nameof(duplicate)) outlives the original" for duplicate in (copy, deepcopy, serialized)
        x = random(ComplexF64, 4, 5)
        A = wrapped(x)'
        B = duplicate(A)
        finalize(A.handle)
        others = [wrapped(100x) for _ in 1:100]
        @test typeof(B) == typeof(A) && Matrix(B) == x' && B * ones(4) == x' * ones(4)
        @test_throws "was finalized" A * ones(4)
        @test_throws "was finalized" nnz(A)
    end

    @testset "a matrix inside another object is copied too" begin
        A, v = wrapped([1 2]), [3]
        for (B, w, C, u) in (deepcopy(Any[A, v, A, v]), serialized(Any[A, v, A, v]))
            @test Matrix(B) == Matrix(C) == [1 2] && w === u == [3]
        end
    end

    @testset "structured factors keep a product sparse" begin
        x, y = random(ComplexF64, 6, 6), random(ComplexF64, 6, 6)
        A, band = wrapped(x), Tridiagonal(y)
        for S in (
            Diagonal(y), I(6), Bidiagonal(y, :L), band, SymTridiagonal(diag(y), diag(y, 1))', Symmetric(band),
            UpperTriangular(band), view(Diagonal(y), :, 6:-1:1), Hermitian(sparse(y + y')), LowerTriangular(sparse(y))',
        )
            @test sparse(S * A) == Matrix(S) * x && S * A isa SparseMatrix
            @test sparse(A * S) == x * Matrix(S) && A * S isa SparseMatrix
        end
        @test sparse(2I * A * I) == 2x
        @test mul!(zeros(ComplexF64, 6, 6), band, A) == band * x
        @test same(UpperTriangular(y) * A, triu(y) * x)

        n = 10^6  # A dense copy would take 8 TB.
        D, T = Diagonal(fill(2.0, n)), SymTridiagonal(ones(n), ones(n - 1))
        @test sparse(D * SparseMatrix(sparse(1.0I, n, n)) * T) == 2sparse(T)
    end

    @testset "multiples and sums of $T" for T in (Bool, Int8, Float32, ComplexF64)
        x, y = random(T, 4, 4), random(Float32, 4, 4)
        A, B = wrapped(x), wrapped(y)
        for f in (
            (A, B) -> A + A, (A, B) -> A' - B, (A, B) -> 2A, (A, B) -> A * 0.5f0, (A, B) -> 1.0im * A, (A, B) -> -A,
            (A, B) -> A / 3, (A, B) -> 2I - A, (A, B) -> A + sparse(y), (A, B) -> y - A, (A, B) -> copy(A),
            (A, B) -> sum(A; dims=1), (A, B) -> sum(A; dims=2),
        )
            @test same(Matrix(f(A, B)), Matrix(f(x, y)))
        end
        @test sum(A) === sum(x)
        @test_throws DimensionMismatch A + ones(3, 4)
    end

    @testset "wrappers as sources" begin
        S = sparse(random(ComplexF64, 5, 5))
        for source in (S', transpose(S), Symmetric(S), Hermitian(S, :L), Symmetric(S)', view(S, 2:4, :), Matrix(S))
            @test Matrix(SparseMatrix(source)) == source
        end
    end

    @testset "errors" begin
        A, x = wrapped([1.5 2; 3 4]), ones(2)
        @test_throws DimensionMismatch A * ones(3)
        @test_throws DimensionMismatch mul!(ones(3), A, x)
        @test_throws "no elements of BigFloat" A * big.(x)
        @test_throws "same-kind" mul!([0, 0], A, x)
        @test_throws "overlaps" mul!(x, A, x)
        damaged = sparse([1 2; 3 4])
        rowvals(damaged)[3] = 9
        @test_throws "row_indices[2] is 9" SparseMatrix(damaged)
    end

    @testset "the extension parses" begin
        code = Meta.parseall(read(joinpath(pkgdir(Spmul), "ext", "SpmulCUDAExt.jl"), String))
        @test last(code.args).head == :module
    end
end
