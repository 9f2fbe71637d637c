#pragma once

#include <concepts>
#include <istream>
#include <ostream>
#include <span>
#include <stdexcept>
#include <utility>

#include "lockstep/process_group.h"

namespace lockstep {

// A view of one parameter tensor and its gradient. The model owns the memory and must not move it.
struct ParameterView {
  std::span<float> values;
  std::span<float> gradient;
};

// Synchronizes the replicas of a model. All methods are collective, and the group must outlive this
// object.
class Replicas {
 public:
  // Broadcasts rank 0's parameter values to all ranks.
  Replicas(ProcessGroup& group, std::vector<ParameterView> parameters);

  // These multiply each local tensor by `share` and all-reduce it. If `share` is this rank's
  // fraction of the global batch, a mean over the local batch becomes the mean over the global
  // batch.
  void averageGradients(float share);
  void averageValues(float share);
  float evenShare() const { return 1 / static_cast<float>(group_->size()); }

 private:
  void average(std::span<float> ParameterView::* part, float share);

  ProcessGroup* group_;
  std::vector<ParameterView> parameters_;
  std::vector<float> bucket_;  // Small tensors are packed into this buffer for a single all-reduce.
};

template <typename Model>
concept HasParameters = requires(Model model) {
  { model.parameters() } -> std::convertible_to<std::vector<ParameterView>>;
};

// Wraps a model for data-parallel training. The model must outlive this object.
template <HasParameters Model>
class DistributedDataParallel : public Replicas {
 public:
  DistributedDataParallel(ProcessGroup& group, Model& model)
      : Replicas(group, model.parameters()), model_(&model) {}

  Model* operator->() const { return model_; }

  template <typename... Arguments>
  decltype(auto) forward(Arguments&&... arguments) {
    return model_->forward(std::forward<Arguments>(arguments)...);
  }

 private:
  Model* model_;
};

// Wraps an optimizer for data-parallel training. `Inner` must have step(); its other methods are
// required only if they are called here. `replicas` and `inner` must outlive this object.
template <typename Inner>
class DistributedOptimizer {
 public:
  DistributedOptimizer(Replicas& replicas, Inner& inner) : replicas_(&replicas), inner_(&inner) {}

  // With a period() of 1, this averages the gradients and then steps. With a longer period (local
  // SGD), it takes a local step, and averages the parameters every period() steps. `share` is this
  // rank's fraction of the global batch.
  void step() { step(replicas_->evenShare()); }
  void step(float share) {
    if (period_ == 1) replicas_->averageGradients(share);
    if (period_ == 1 || share != 0) inner_->step();  // An empty local batch has no valid gradient.
    ++steps_;
    hasTakenLocalStep_ = hasTakenLocalStep_ || period_ > 1;
    // After a local step the optimizer states differ between ranks, so equal gradients no longer
    // give equal updates, and the parameters must be averaged even with a period of 1.
    if (hasTakenLocalStep_ && ++stepsSinceAverage_ >= period_) synchronize();
  }

  // Averages the parameters. Call it after the last step if the period has ever been greater than
  // 1.
  void synchronize() {
    replicas_->averageValues(replicas_->evenShare());
    stepsSinceAverage_ = 0;
  }

  int64_t period() const { return period_; }
  void setPeriod(int64_t steps) {
    if (steps < 1) {
      throw std::invalid_argument("the period must be at least 1, got " + std::to_string(steps));
    }
    period_ = steps;
  }

  void zeroGradients() { inner_->zeroGradients(); }
  auto learningRate() const { return inner_->learningRate(); }
  void setLearningRate(double rate) { inner_->setLearningRate(rate); }

  int64_t steps() const { return steps_; }
  void resetSteps() { steps_ = 0; }

  // These save and load the state of this object and of the inner optimizer, but not the model.
  // load() throws std::runtime_error for an invalid stream.
  void save(std::ostream& to) const {
    to << kFormat << ' ' << steps_ << ' ' << period_ << ' ' << stepsSinceAverage_ << ' '
       << hasTakenLocalStep_ << '\n';
    inner_->save(to);
  }

  void load(std::istream& from) {
    DistributedOptimizer loaded = *this;
    std::string format;
    from >> format >> loaded.steps_ >> loaded.period_ >> loaded.stepsSinceAverage_ >>
        loaded.hasTakenLocalStep_;
    if (!from.ignore() || format != kFormat || loaded.period_ < 1) {
      throw std::runtime_error("the stream does not contain a valid DistributedOptimizer state");
    }
    inner_->load(from);
    *this = loaded;
  }

 private:
  static constexpr const char* kFormat = "lockstep-optimizer-1";

  Replicas* replicas_;
  Inner* inner_;
  int64_t steps_ = 0;
  int64_t period_ = 1;
  int64_t stepsSinceAverage_ = 0;
  bool hasTakenLocalStep_ = false;
};

}  // namespace lockstep
