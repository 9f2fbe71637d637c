#include "ops/cpu/onednn.h"

#include <map>

#include <dnnl.hpp>

namespace lockstep {
namespace {

using MemoryDesc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

Dims toDims(std::initializer_list<size_t> extents) {
  return {extents.begin(), extents.end()};
}

MemoryDesc makeImageDesc(ImageShape shape, Type type) {
  return {toDims({shape.samples, shape.channels, shape.height, shape.width}), type, Tag::nhwc};
}

// This block has everything that differs between oneDNN 2 and 3. The `hint` of a backward primitive
// is its forward primitive.
#if DNNL_VERSION_MAJOR < 3
constexpr std::tuple kRelu{1.0F, dnnl::algorithm::eltwise_relu, 0.0F, 0.0F};

template <typename Primitive, typename... Hint>
auto createPrimitiveDesc(const auto& operands, const dnnl::primitive_attr& attributes,
                         const dnnl::engine& engine, const Hint&... hint) {
  return typename Primitive::primitive_desc(
      std::make_from_tuple<typename Primitive::desc>(operands), attributes, engine, hint...);
}
#else
constexpr std::tuple kRelu{dnnl::algorithm::eltwise_relu, 0.0F, 0.0F};

template <typename Primitive, typename... Hint>
auto createPrimitiveDesc(const auto& operands, const dnnl::primitive_attr& attributes,
                         const dnnl::engine& engine, const Hint&... hint) {
  return std::make_from_tuple<typename Primitive::primitive_desc>(
      std::tuple_cat(std::tie(engine), operands, std::tie(hint..., attributes)));
}
#endif

// The caller provides the scratchpad, because a scratchpad that oneDNN manages belongs to the
// thread that created the primitive.
dnnl::primitive_attr makeAttributes(WriteMode mode, bool appliesRelu = false) {
  dnnl::post_ops postOps;
  if (mode == WriteMode::Accumulate) postOps.append_sum();
  if (appliesRelu) std::apply([&](auto... terms) { postOps.append_eltwise(terms...); }, kRelu);
  dnnl::primitive_attr result;
  result.set_post_ops(postOps);
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return result;
}

Type getDataType(TensorView tensor) {
  return tensor.dtype == DType::F32 ? Type::f32 : Type::bf16;
}

// `sizes` are m, n and k.
void sgemm(StridedBatch a, StridedBatch b, StridedBatch c, std::array<size_t, 3> sizes, float scale,
           WriteMode mode) {
  const auto toDim = [](size_t value) { return static_cast<dnnl_dim_t>(value); };
  dnnl::error::wrap_c_api(
      dnnl_sgemm(a.isTransposed ? 'T' : 'N', b.isTransposed ? 'T' : 'N', toDim(sizes[0]),
                 toDim(sizes[1]), toDim(sizes[2]), scale, a.data, toDim(a.rowStride), b.data,
                 toDim(b.rowStride), mode == WriteMode::Accumulate ? 1 : 0, c.data,
                 toDim(c.rowStride)),
      "dnnl_sgemm failed");
}

// A primitive, with the layouts that it has chosen.
struct Operation {
  template <typename Plan>
  // NOLINTNEXTLINE(cppcoreguidelines-slicing): the base class is a handle to the full descriptor.
  explicit Operation(const Plan& descriptor) : plan(descriptor), primitive(descriptor.get()) {}

  MemoryDesc getLayout(int argument) const {
    return plan.query_md(dnnl::query::exec_arg_md, argument);
  }

  dnnl::primitive_desc_base plan;
  dnnl::primitive primitive;
};

struct ConvolutionPlan {
  ConvolutionPlan(const dnnl::engine& engine, const ConvolutionArgs& args, Type type)
      : weightSizes(toDims({args.shape.output.channels, args.shape.input.channels,
                            args.shape.kernelSize, args.shape.kernelSize})),
        weights(weightSizes, Type::f32, Tag::oihw),
        bias(toDims({args.shape.output.channels}), Type::f32, Tag::x),
        anyWeights(weightSizes, type, Tag::any),
        strides(toDims({args.shape.stride, args.shape.stride})),
        padding(toDims({args.shape.padding, args.shape.padding})),
        forwardPlan(createPrimitiveDesc<dnnl::convolution_forward>(
            std::tuple(dnnl::prop_kind::forward_training, kAlgorithm,
                       makeImageDesc(args.shape.input, type), anyWeights, bias,
                       makeImageDesc(args.shape.output, Type::f32), strides, padding, padding),
            makeAttributes(WriteMode::Overwrite, args.relu.forwardOnOutput), engine)),
        forward(forwardPlan),
        forwardReorder(
            makeReorder(weights, forward.getLayout(DNNL_ARG_WEIGHTS), WriteMode::Overwrite)) {}

  Operation makeReorder(const MemoryDesc& source, const MemoryDesc& destination,
                        WriteMode mode) const {
    const dnnl::engine engine = forwardPlan.get_engine();
    return Operation(
        dnnl::reorder::primitive_desc(engine, source, engine, destination, makeAttributes(mode)));
  }

  void planWeightGradient(const ConvolutionArgs& args, Type type) {
    wgrad.emplace(createPrimitiveDesc<dnnl::convolution_backward_weights>(
        std::tuple(kAlgorithm, makeImageDesc(args.shape.input, type),
                   MemoryDesc(weightSizes, Type::f32, Tag::any), bias,
                   makeImageDesc(args.shape.output, type), strides, padding, padding),
        makeAttributes(WriteMode::Overwrite), forwardPlan.get_engine(), forwardPlan));
    for (const WriteMode mode : {WriteMode::Overwrite, WriteMode::Accumulate}) {
      gradWeightReorders.emplace(
          mode, makeReorder(wgrad->getLayout(DNNL_ARG_DIFF_WEIGHTS), weights, mode));
      gradBiasReorders.emplace(mode, makeReorder(bias, bias, mode));
    }
  }

  void planInputGradient(const ConvolutionArgs& args, Type type) {
    dgrad.emplace(createPrimitiveDesc<dnnl::convolution_backward_data>(
        std::tuple(kAlgorithm, makeImageDesc(args.shape.input, Type::f32), anyWeights,
                   makeImageDesc(args.shape.output, type), strides, padding, padding),
        makeAttributes(WriteMode::Overwrite), forwardPlan.get_engine(), forwardPlan));
    dgradReorder = makeReorder(weights, dgrad->getLayout(DNNL_ARG_WEIGHTS), WriteMode::Overwrite);
  }

  static constexpr auto kAlgorithm = dnnl::algorithm::convolution_direct;

  Dims weightSizes;
  MemoryDesc weights;  // The stored layout of the weights: PyTorch's OIHW.
  MemoryDesc bias;
  MemoryDesc anyWeights;
  Dims strides;
  Dims padding;
  dnnl::convolution_forward::primitive_desc forwardPlan;
  Operation forward;
  Operation forwardReorder;
  std::optional<Operation> wgrad;
  std::map<WriteMode, Operation> gradWeightReorders;
  std::map<WriteMode, Operation> gradBiasReorders;
  std::optional<Operation> dgrad;
  std::optional<Operation> dgradReorder;
};

}  // namespace

struct OneDnn::Plans {
  explicit Plans(Device& device)
      : workspace(device), reorderedWeights(device), biasGradient(device) {}

  void run(const Operation& operation, std::initializer_list<std::pair<int, const void*>> data) {
    const MemoryDesc scratch = operation.plan.scratchpad_desc();
    std::unordered_map<int, dnnl::memory> args{
        {DNNL_ARG_SCRATCHPAD, {scratch, engine, workspace.reserve<std::byte>(scratch.get_size())}}};
    for (const auto& [argument, address] : data) {
      args[argument] = {operation.getLayout(argument), engine, const_cast<void*>(address)};
    }
    operation.primitive.execute(stream, args);
  }

  const void* reorderWeights(const Operation& reorder, const void* weights) {
    void* destination =
        reorderedWeights.reserve<std::byte>(reorder.getLayout(DNNL_ARG_TO).get_size());
    run(reorder, {{DNNL_ARG_FROM, weights}, {DNNL_ARG_TO, destination}});
    return destination;
  }

  ConvolutionPlan& getConvolution(const ConvolutionArgs& args) {
    return convolutions
        .try_emplace({args.shape.getKey(), args.input.dtype, args.relu.forwardOnOutput}, engine,
                     args, getDataType(args.input))
        .first->second;
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  Workspace workspace;
  Workspace reorderedWeights;
  Workspace biasGradient;
  std::map<std::tuple<ConvolutionShape::Key, DType, bool>, ConvolutionPlan> convolutions;
  std::map<std::tuple<Dims, Dims, Dims, WriteMode>, Operation> matmuls;
};

OneDnn::OneDnn(Device& device) : plans_(std::make_unique<Plans>(device)) {}

OneDnn::~OneDnn() = default;

void OneDnn::runBatchEntry(const BatchedGemmArgs& gemm, size_t outer, size_t inner) {
  sgemm(gemm.a.select(outer, inner), gemm.b.select(outer, inner), gemm.c.select(outer, inner),
        {gemm.m, gemm.n, gemm.k}, gemm.scale, gemm.mode);
}

void OneDnn::gemm(GemmOperand a, GemmOperand b, TensorView c, WriteMode mode) {
  const size_t k = a.isTransposed ? a.tensor.rows : a.tensor.columns;
  if (a.tensor.dtype == DType::F32) {
    const auto toBatch = [](GemmOperand operand) {
      return StridedBatch{operand.tensor.getRow<float>(0), operand.tensor.stride, 0, 0,
                          operand.isTransposed};
    };
    return sgemm(toBatch(a), toBatch(b), toBatch({c}), {c.rows, c.columns, k}, 1, mode);
  }
  const auto getStrides = [](GemmOperand operand) {
    const size_t stride = operand.tensor.stride;
    return operand.isTransposed ? toDims({1, stride}) : toDims({stride, 1});
  };
  const std::tuple key{toDims({c.rows, c.columns, k}), getStrides(a), getStrides(b), mode};
  if (!plans_->matmuls.contains(key)) {
    const std::tuple operands(MemoryDesc(toDims({c.rows, k}), Type::bf16, getStrides(a)),
                              MemoryDesc(toDims({k, c.columns}), Type::bf16, getStrides(b)),
                              MemoryDesc(toDims({c.rows, c.columns}), Type::f32, Tag::ab));
    plans_->matmuls.emplace(
        key, createPrimitiveDesc<dnnl::matmul>(operands, makeAttributes(mode), plans_->engine));
  }
  plans_->run(
      plans_->matmuls.at(key),
      {{DNNL_ARG_SRC, a.tensor.data}, {DNNL_ARG_WEIGHTS, b.tensor.data}, {DNNL_ARG_DST, c.data}});
}

void OneDnn::convolutionForward(const ConvolutionArgs& args, TensorView output) {
  const ConvolutionPlan& plan = plans_->getConvolution(args);
  plans_->run(plan.forward,
              {{DNNL_ARG_SRC, args.input.data},
               {DNNL_ARG_WEIGHTS, plans_->reorderWeights(plan.forwardReorder, args.weight.data)},
               {DNNL_ARG_BIAS, args.bias.data},
               {DNNL_ARG_DST, output.data}});
}

void OneDnn::convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) {
  ConvolutionPlan& plan = plans_->getConvolution(args);
  if (!plan.wgrad) plan.planWeightGradient(args, getDataType(args.input));
  const void* weights = plans_->reorderedWeights.reserve<std::byte>(
      plan.wgrad->getLayout(DNNL_ARG_DIFF_WEIGHTS).get_size());
  const float* bias = plans_->biasGradient.reserve<float>(args.shape.output.channels);
  plans_->run(*plan.wgrad, {{DNNL_ARG_SRC, args.input.data},
                            {DNNL_ARG_DIFF_DST, gradients.output.data},
                            {DNNL_ARG_DIFF_WEIGHTS, weights},
                            {DNNL_ARG_DIFF_BIAS, bias}});
  plans_->run(plan.gradWeightReorders.at(gradients.mode),
              {{DNNL_ARG_FROM, weights}, {DNNL_ARG_TO, gradients.weight}});
  plans_->run(plan.gradBiasReorders.at(gradients.mode),
              {{DNNL_ARG_FROM, bias}, {DNNL_ARG_TO, gradients.bias}});

  if (!gradients.input) return;
  if (!plan.dgrad) plan.planInputGradient(args, getDataType(args.input));
  plans_->run(*plan.dgrad,
              {{DNNL_ARG_DIFF_DST, gradients.output.data},
               {DNNL_ARG_WEIGHTS, plans_->reorderWeights(*plan.dgradReorder, args.weight.data)},
               {DNNL_ARG_DIFF_SRC, gradients.input.data}});
}

}  // namespace lockstep
