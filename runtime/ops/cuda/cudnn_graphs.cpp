#include "ops/cuda/cudnn_graphs.h"

#include <cudnn_frontend.h>

#include <map>

#include "base/error.h"
#include "base/log.h"

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;

using GraphPointer = std::shared_ptr<fe::graph::Graph>;
using TensorPointer = std::shared_ptr<fe::graph::Tensor_attributes>;
using Dimensions = std::vector<int64_t>;

// The ids that bind a graph's tensors to memory when it is executed.
enum TensorId : uint8_t { X = 1, Filter, Y, Q, K, V, O, Stats, GradO, GradQ, GradK, GradV };

struct TensorLayout {
  Dimensions sizes;
  Dimensions strides;
};

Dimensions toDimensions(std::initializer_list<size_t> values) {
  return {values.begin(), values.end()};
}

// cuDNN always lists dimensions as NCHW; the strides make the layout channels-last.
TensorLayout getImageLayout(ImageShape shape) {
  const auto [samples, height, width, channels] = shape;
  return {toDimensions({samples, channels, height, width}),
          toDimensions({height * width * channels, 1, width * channels, channels})};
}

// The dimensions are (batch, heads, sequence, head size), and a token's row has `rowStride`
// elements.
TensorLayout getHeadLayout(const AttentionArgs& args, size_t rowStride) {
  return {toDimensions({args.sampleCount(), args.headCount, args.sequenceLength, args.headDim()}),
          toDimensions({args.sequenceLength * rowStride, args.headDim(), rowStride, 1})};
}

TensorLayout getStatsLayout(const AttentionArgs& args) {
  return {toDimensions({args.sampleCount(), args.headCount, args.sequenceLength, 1}),
          toDimensions({args.headCount * args.sequenceLength, args.sequenceLength, 1, 1})};
}

GraphPointer createGraph(DType dtype) {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(dtype == DType::F32 ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  return graph;
}

TensorPointer addInput(const GraphPointer& graph, TensorId id, const TensorLayout& layout) {
  return graph->tensor(
      fe::graph::Tensor_attributes().set_uid(id).set_dim(layout.sizes).set_stride(layout.strides));
}

void markOutput(const TensorPointer& tensor, TensorId id, const TensorLayout& layout) {
  tensor->set_output(true).set_uid(id).set_dim(layout.sizes).set_stride(layout.strides);
}

template <typename Attributes>
Attributes makeConvolutionAttributes(const ConvolutionShape& shape) {
  return Attributes()
      .set_padding(toDimensions({shape.padding, shape.padding}))
      .set_stride(toDimensions({shape.stride, shape.stride}))
      .set_dilation({1, 1});
}

GraphPointer makeConvolutionGraph(const ConvolutionCall& call) {
  const ConvolutionShape& shape = call.shape;
  const TensorLayout x = getImageLayout(shape.input);
  const TensorLayout y = getImageLayout(shape.output);
  const TensorLayout filter = getImageLayout(
      {shape.output.channels, shape.kernelSize, shape.kernelSize, shape.input.channels});
  const GraphPointer graph = createGraph(call.x.dtype);
  if (call.pass == ConvolutionPass::Forward) {
    const auto attributes = makeConvolutionAttributes<fe::graph::Conv_fprop_attributes>(shape);
    markOutput(
        graph->conv_fprop(addInput(graph, X, x), addInput(graph, Filter, filter), attributes), Y,
        y);
  } else if (call.pass == ConvolutionPass::Dgrad) {
    const auto attributes = makeConvolutionAttributes<fe::graph::Conv_dgrad_attributes>(shape);
    markOutput(
        graph->conv_dgrad(addInput(graph, Y, y), addInput(graph, Filter, filter), attributes), X,
        x);
  } else {
    const auto attributes = makeConvolutionAttributes<fe::graph::Conv_wgrad_attributes>(shape);
    markOutput(graph->conv_wgrad(addInput(graph, Y, y), addInput(graph, X, x), attributes), Filter,
               filter);
  }
  return graph;
}

float getAttentionScale(const AttentionArgs& args) {
  return 1 / std::sqrt(static_cast<float>(args.headDim()));
}

GraphPointer makeAttentionForwardGraph(const AttentionArgs& args) {
  const TensorLayout packed = getHeadLayout(args, args.qkv.stride);
  const GraphPointer graph = createGraph(args.qkv.dtype);
  const auto [output, stats] = graph->sdpa(addInput(graph, Q, packed), addInput(graph, K, packed),
                                           addInput(graph, V, packed),
                                           fe::graph::SDPA_attributes()
                                               .set_generate_stats(true)
                                               .set_attn_scale(getAttentionScale(args))
                                               .set_causal_mask(true));
  markOutput(output, O, getHeadLayout(args, args.output.stride));
  markOutput(stats, Stats, getStatsLayout(args));
  stats->set_data_type(fe::DataType_t::FLOAT);
  return graph;
}

GraphPointer makeAttentionBackwardGraph(const AttentionArgs& args) {
  const TensorLayout packed = getHeadLayout(args, args.qkv.stride);
  const TensorLayout output = getHeadLayout(args, args.output.stride);
  const GraphPointer graph = createGraph(args.qkv.dtype);
  const TensorPointer stats = addInput(graph, Stats, getStatsLayout(args));
  stats->set_data_type(fe::DataType_t::FLOAT);
  const auto [gradQ, gradK, gradV] = graph->sdpa_backward(
      addInput(graph, Q, packed), addInput(graph, K, packed), addInput(graph, V, packed),
      addInput(graph, O, output), addInput(graph, GradO, output), stats,
      fe::graph::SDPA_backward_attributes()
          .set_attn_scale(getAttentionScale(args))
          .set_causal_mask(true)
          .set_deterministic_algorithm(true));
  markOutput(gradQ, GradQ, packed);
  markOutput(gradK, GradK, packed);
  markOutput(gradV, GradV, packed);
  return graph;
}

// Returns the address of Q, K or V (`part` 0, 1 or 2) in a packed tensor.
void* getPackedPart(TensorView qkv, size_t part) {
  return qkv.getRow<BFloat16>(0) + part * (qkv.columns / 3);
}

class FrontendGraphs final : public CudnnGraphs {
 public:
  FrontendGraphs(cudaStream_t stream, WorkspaceAllocator reserveWorkspace)
      : reserveWorkspace_(std::move(reserveWorkspace)) {
    const auto checkCudnn = [](cudnnStatus_t status) {
      if (status == CUDNN_STATUS_SUCCESS) return;
      throw InputError("cannot initialize cuDNN: {}", cudnnGetErrorString(status));
    };
    cudnnHandle_t handle = nullptr;
    checkCudnn(cudnnCreate(&handle));
    handle_.reset(handle);
    checkCudnn(cudnnSetStream(handle, stream));
  }

  void convolve(const ConvolutionCall& call) override {
    GraphPointer& graph = convolutions_[{call.shape.getKey(), call.x.dtype, call.pass}];
    if (graph == nullptr) graph = buildConvolution(call);
    std::unordered_map<int64_t, void*> tensors{
        {X, call.x.data}, {Filter, call.filter.data}, {Y, call.y.data}};
    execute(*graph, tensors);
  }

  bool planAttention(const AttentionArgs& args) override {
    const auto [entry, isNew] = attention_.try_emplace(getAttentionKey(args));
    if (isNew) {
      const AttentionGraphs graphs{makeAttentionForwardGraph(args),
                                   makeAttentionBackwardGraph(args)};
      fe::error_t status = graphs.forward->build(handle_.get(), {fe::HeurMode_t::A});
      if (status.is_good()) status = graphs.backward->build(handle_.get(), {fe::HeurMode_t::A});
      if (status.is_good()) {
        entry->second = graphs;
      } else {
        logLine("using unfused attention for sequence length {} and head size {}; cuDNN: {}",
                args.sequenceLength, args.headDim(), status.get_message());
      }
    }
    return entry->second.forward != nullptr;
  }

  void attentionForward(const AttentionArgs& args) override {
    std::unordered_map<int64_t, void*> tensors = bindAttention(args);
    execute(*attention_.at(getAttentionKey(args)).forward, tensors);
  }

  void attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    std::unordered_map<int64_t, void*> tensors = bindAttention(args);
    tensors.insert({{GradO, gradients.output.data},
                    {GradQ, getPackedPart(gradients.qkv, 0)},
                    {GradK, getPackedPart(gradients.qkv, 1)},
                    {GradV, getPackedPart(gradients.qkv, 2)}});
    execute(*attention_.at(getAttentionKey(args)).backward, tensors);
  }

 private:
  using AttentionKey = std::array<size_t, 4>;

  // Both graphs are null if cuDNN does not support the shape.
  struct AttentionGraphs {
    GraphPointer forward;
    GraphPointer backward;
  };

  static AttentionKey getAttentionKey(const AttentionArgs& args) {
    return {args.sampleCount(), args.headCount, args.sequenceLength, args.headDim()};
  }

  static std::unordered_map<int64_t, void*> bindAttention(const AttentionArgs& args) {
    return {{Q, getPackedPart(args.qkv, 0)},
            {K, getPackedPart(args.qkv, 1)},
            {V, getPackedPart(args.qkv, 2)},
            {O, args.output.data},
            {Stats, args.logSumExp}};
  }

  // Takes the heuristic's first deterministic engine. Timing the candidates would change the
  // rounding from run to run.
  GraphPointer buildConvolution(const ConvolutionCall& call) const {
    // Each attempt needs a new graph, because a graph keeps its deselected engines.
    GraphPointer graph = makeConvolutionGraph(call);
    if (planConvolution(*graph, call.x.dtype, /*isStrict=*/true).is_good()) return graph;
    graph = makeConvolutionGraph(call);
    fe::error_t status = planConvolution(*graph, call.x.dtype, /*isStrict=*/false);
    if (status.is_good()) return graph;
    const ImageShape input = call.shape.input;
    throw InputError(
        "cuDNN has no deterministic convolution with kernel {} for an input of shape {}: {}",
        call.shape.kernelSize,
        formatShape({input.samples, input.channels, input.height, input.width}),
        status.get_message());
  }

  // Without `isStrict`, this accepts the engines that PyTorch's deterministic mode accepts.
  // `isStrict` also excludes reduced-precision reductions and workspaces above kMaxWorkspaceBytes.
  fe::error_t planConvolution(fe::graph::Graph& graph, DType dtype, bool isStrict) const {
    constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 30;
    using enum fe::NumericalNote_t;
    fe::error_t status = graph.validate();
    if (status.is_good()) status = graph.build_operation_graph(handle_.get());
    if (status.is_good()) {
      status = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    }
    if (status.is_bad()) return status;

    graph.deselect_numeric_notes({NONDETERMINISTIC, DOWN_CONVERT_INPUTS});
    // Tensor Cores would round fp32 inputs to TF32.
    if (dtype == DType::F32) graph.deselect_numeric_notes({TENSOR_CORE});
    if (isStrict) {
      graph.deselect_numeric_notes({REDUCED_PRECISION_REDUCTION})
          .deselect_workspace_greater_than(kMaxWorkspaceBytes);
    }
    status = graph.check_support();
    return status.is_good() ? graph.build_plans() : status;
  }

  void execute(const fe::graph::Graph& graph, std::unordered_map<int64_t, void*>& tensors) const {
    void* workspace = reserveWorkspace_(static_cast<size_t>(graph.get_workspace_size()));
    fe::error_t status = graph.execute(handle_.get(), tensors, workspace);
    if (status.is_bad()) throw std::runtime_error("cuDNN: " + status.get_message());
  }

  WorkspaceAllocator reserveWorkspace_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::tuple<ConvolutionShape::Key, DType, ConvolutionPass>, GraphPointer> convolutions_;
  std::map<AttentionKey, AttentionGraphs> attention_;
};

}  // namespace

std::unique_ptr<CudnnGraphs> makeCudnnGraphs(cudaStream_t stream,
                                             CudnnGraphs::WorkspaceAllocator reserveWorkspace) {
  return std::make_unique<FrontendGraphs>(stream, std::move(reserveWorkspace));
}

}  // namespace lockstep::cuda
