// CPU implementations of the cuBLASLt functions that Lockstep calls, following NVIDIA's manual.

#include <cublasLt.h>

#include <cstring>
#include <map>

#include "base/error.h"
#include "emulated/elements.h"
#include "emulated/stream.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

namespace {

using lockstep::DType;
using lockstep::TensorView;
using lockstep::emulated::loadElement;

constexpr auto kCublasSuccess = CUBLAS_STATUS_SUCCESS;

// A column-major matrix: each row of `tensor` is one of its columns.
struct Layout {
  TensorView tensor;
  int32_t batchCount = 1;
  int64_t batchStride = 0;
};

struct Attributes {
  template <typename T>
  T get(int name) const {
    lockstep::ensure(values.at(name).size() == sizeof(T), "the attribute's size is sizeof(T)");
    T value;
    std::memcpy(static_cast<void*>(&value), values.at(name).data(), sizeof value);
    return value;
  }

  std::map<int, std::string> values;
};

template <typename T, typename Handle>
cublasStatus_t create(Handle* handle, T value = {}) {
  *handle = reinterpret_cast<Handle>(new T(std::move(value)));
  return kCublasSuccess;
}

template <typename T>
cublasStatus_t destroy(void* handle) {
  delete static_cast<T*>(handle);
  return kCublasSuccess;
}

struct Matrix {
  TensorView tensor;
  bool isTransposed = false;

  size_t getRowCount() const { return isTransposed ? tensor.rows : tensor.columns; }
  size_t getColumnCount() const { return isTransposed ? tensor.columns : tensor.rows; }
  size_t getOffset(size_t row, size_t column) const {
    return isTransposed ? column + row * tensor.stride : row + column * tensor.stride;
  }
  double load(size_t row, size_t column) const {
    return loadElement(tensor, getOffset(row, column));
  }
};

void runReferenceGemm(Matrix a, Matrix b, float alpha, float beta, TensorView bias,
                      bool appliesRelu, Matrix d) {
  lockstep::ensure(a.getRowCount() == d.getRowCount() && a.getColumnCount() == b.getRowCount() &&
                       b.getColumnCount() == d.getColumnCount() && a.tensor.dtype == b.tensor.dtype,
                   "the shapes and types of a GEMM agree");
  for (size_t column = 0; column < d.getColumnCount(); ++column) {
    for (size_t row = 0; row < d.getRowCount(); ++row) {
      double sum =
          (bias ? loadElement(bias, row) : 0) + (beta == 0 ? 0 : beta * d.load(row, column));
      for (size_t k = 0; k < a.getColumnCount(); ++k)
        sum += alpha * a.load(row, k) * b.load(k, column);
      lockstep::emulated::storeElement(d.tensor, d.getOffset(row, column),
                                       appliesRelu ? std::max(sum, 0.0) : sum);
    }
  }
}

}  // namespace

// clang-format off
const char* cublasLtGetStatusString(cublasStatus_t) { return "an error"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create<int>(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(handle); }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows, uint64_t columns, int64_t stride) {
  return create(handle, Layout{{nullptr, type == CUDA_R_32F ? DType::F32 : DType::BF16, columns, rows, static_cast<size_t>(stride)}});
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle, cublasLtMatrixLayoutAttribute_t name, const void* value, size_t bytes) {
  Layout& layout = *reinterpret_cast<Layout*>(handle);
  std::memcpy(name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? static_cast<void*>(&layout.batchCount) : &layout.batchStride, value, bytes);
  return kCublasSuccess;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t, cudaDataType_t) { return create<Attributes>(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy<Attributes>(operation); }
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, const void* value, size_t bytes) {
  reinterpret_cast<Attributes*>(operation)->values[name].assign(static_cast<const char*>(value), bytes);
  return kCublasSuccess;
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t*) { return kCublasSuccess; }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) { return kCublasSuccess; }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, const void*, size_t) { return kCublasSuccess; }
// clang-format on

// The real heuristic may find no algorithm. This one finds none for an epilogue on unaligned bf16.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t dLayout,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* count) {
  const auto epilogue =
      reinterpret_cast<Attributes*>(operation)->get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
  const TensorView d = reinterpret_cast<Layout*>(dLayout)->tensor;
  *count =
      epilogue == CUBLASLT_EPILOGUE_DEFAULT || d.dtype == DType::F32 || d.stride % 8 == 0 ? 1 : 0;
  return *count == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : kCublasSuccess;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t aLayout, const void* b,
                              cublasLtMatrixLayout_t bLayout, const void* beta, const void* /*c*/,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t dLayout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  const Attributes& attributes = *reinterpret_cast<Attributes*>(operation);
  const auto epilogue = attributes.get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
  const Layout& result = *reinterpret_cast<Layout*>(dLayout);
  void* bias = (epilogue & CUBLASLT_EPILOGUE_BIAS) == 0
                   ? nullptr
                   : attributes.get<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  for (int32_t i = 0; i < result.batchCount; ++i) {
    const auto select = [&](const void* data, cublasLtMatrixLayout_t handle) {
      const Layout& layout = *reinterpret_cast<Layout*>(handle);
      return layout.tensor.withData(static_cast<std::byte*>(const_cast<void*>(data)) +
                                    i * layout.batchStride * getElementSize(layout.tensor.dtype));
    };
    const auto isTransposed = [&](int name) {
      return attributes.get<int32_t>(name) == CUBLAS_OP_T;
    };
    lockstep::emulated::enqueue(std::bind_front(
        runReferenceGemm, Matrix{select(a, aLayout), isTransposed(CUBLASLT_MATMUL_DESC_TRANSA)},
        Matrix{select(b, bLayout), isTransposed(CUBLASLT_MATMUL_DESC_TRANSB)},
        *static_cast<const float*>(alpha), *static_cast<const float*>(beta),
        result.tensor.withData(bias), (epilogue & CUBLASLT_EPILOGUE_RELU) != 0,
        Matrix{select(d, dLayout)}));
  }
  return kCublasSuccess;
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
