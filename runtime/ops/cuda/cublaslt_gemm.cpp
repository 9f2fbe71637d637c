#include "ops/cuda/cublaslt_gemm.h"

#include <cublasLt.h>

#include "base/error.h"

// cuBLASLt's matrices are column-major, so it interprets each row-major TensorView as its transpose
// and computes c^T = b^T a^T. Its bias has one value per row of c^T, and so per column of c.

namespace lockstep::cuda {
namespace {

using OwnedLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using OwnedOperation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using OwnedPreference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void checkCublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) check(cudaErrorMemoryAllocation, "cuBLASLt");
  throw std::runtime_error(fmt::format("cuBLASLt: {}", cublasLtGetStatusString(status)));
}

OwnedLayout createLayout(TensorView tensor, size_t batchCount, size_t batchStride) {
  cublasLtMatrixLayout_t layout = nullptr;
  // NOLINTNEXTLINE(readability-suspicious-call-argument): its matrices are column-major.
  checkCublas(
      cublasLtMatrixLayoutCreate(&layout, tensor.dtype == DType::F32 ? CUDA_R_32F : CUDA_R_16BF,
                                 tensor.columns, tensor.rows, static_cast<int64_t>(tensor.stride)));
  OwnedLayout owner(layout);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    checkCublas(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batchCount));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, static_cast<int64_t>(batchStride));
  return owner;
}

// Returns the alignment in bytes that all matrices have, capped at 16, since no kernel needs more.
uint32_t getAlignment(const GemmArgs& gemm, const GemmBatch& batch) {
  size_t bits = 16;
  const std::array tensors{gemm.a.tensor, gemm.b.tensor, gemm.c};
  for (size_t i = 0; i < tensors.size(); ++i) {
    bits |= reinterpret_cast<uintptr_t>(tensors[i].data) |
            batch.strides[i] * getElementSize(tensors[i].dtype);
  }
  return uint32_t{1} << std::countr_zero(bits);
}

void setAttribute(const OwnedOperation& operation, cublasLtMatmulDescAttributes_t attribute,
                  auto value) {
  checkCublas(cublasLtMatmulDescSetAttribute(operation.get(), attribute, static_cast<void*>(&value),
                                             sizeof value));
}

cublasLtEpilogue_t getEpilogue(const GemmArgs& gemm) {
  if (!gemm.bias) return CUBLASLT_EPILOGUE_DEFAULT;
  return gemm.appliesRelu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
}

OwnedOperation createOperation(const GemmArgs& gemm) {
  cublasLtMatmulDesc_t handle = nullptr;
  // CUBLAS_COMPUTE_32F accumulates in fp32, and never rounds fp32 operands to TF32.
  checkCublas(cublasLtMatmulDescCreate(&handle, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  OwnedOperation operation(handle);
  setAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA,
               gemm.b.isTransposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  setAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB,
               gemm.a.isTransposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  setAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, getEpilogue(gemm));
  setAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data);
  return operation;
}

OwnedPreference createPreference(uint32_t alignmentBytes, DType outputType) {
  cublasLtMatmulPreference_t preference = nullptr;
  checkCublas(cublasLtMatmulPreferenceCreate(&preference));
  OwnedPreference owner(preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    checkCublas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{CublasLtGemm::kWorkspaceBytes});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(operand, alignmentBytes);
  }
  // Allow only split-K reduction in fp32. The other schemes would round partial sums to bf16.
  if (outputType == DType::BF16) {
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  return owner;
}

}  // namespace

struct CublasLtGemm::GemmPlan {
  // Takes the heuristic's first choice. Benchmarking the candidates could select a different
  // algorithm in each run, which would make results non-reproducible.
  GemmPlan(cublasLtHandle_t handle, const GemmArgs& gemm, const GemmBatch& batch)
      : operation(createOperation(gemm)),
        a(createLayout(gemm.a.tensor, batch.count, batch.strides[0])),
        b(createLayout(gemm.b.tensor, batch.count, batch.strides[1])),
        c(createLayout(gemm.c, batch.count, batch.strides[2])) {
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, operation.get(), b.get(), a.get(), c.get(), c.get(),
        createPreference(getAlignment(gemm, batch), gemm.c.dtype).get(), 1, &heuristicResult,
        &algorithmCount);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) checkCublas(status);
  }

  OwnedOperation operation;
  OwnedLayout a;
  OwnedLayout b;
  OwnedLayout c;
  cublasLtMatmulHeuristicResult_t heuristicResult{};
  int algorithmCount = 0;
};

CublasLtGemm::CublasLtGemm() {
  cublasLtHandle_t handle = nullptr;
  checkCublas(cublasLtCreate(&handle));
  handle_.reset(handle, cublasLtDestroy);
}

CublasLtGemm::~CublasLtGemm() = default;

bool CublasLtGemm::tryRun(cudaStream_t stream, void* workspace, const GemmArgs& gemm,
                          const GemmBatch& batch) {
  const TensorView a = gemm.a.tensor;
  const TensorView b = gemm.b.tensor;
  const TensorView c = gemm.c;
  std::unique_ptr<GemmPlan>& plan =
      plans_[{c.rows, c.columns, gemm.k(), a.stride, b.stride, c.stride, batch.count,
              batch.strides[0], batch.strides[1], batch.strides[2], gemm.a.isTransposed ? 1U : 0U,
              gemm.b.isTransposed ? 1U : 0U, std::to_underlying(a.dtype),
              std::to_underlying(c.dtype), getEpilogue(gemm), getAlignment(gemm, batch)}];
  if (plan == nullptr) plan = std::make_unique<GemmPlan>(handle_.get(), gemm, batch);
  if (plan->algorithmCount == 0) return false;

  setAttribute(plan->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data);
  const float beta = gemm.mode == WriteMode::Accumulate ? 1 : 0;
  checkCublas(cublasLtMatmul(handle_.get(), plan->operation.get(), &batch.scale, b.data,
                             plan->b.get(), a.data, plan->a.get(), &beta, c.data, plan->c.get(),
                             c.data, plan->c.get(), &plan->heuristicResult.algo, workspace,
                             kWorkspaceBytes, stream));
  return true;
}

}  // namespace lockstep::cuda
