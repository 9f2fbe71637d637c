#include <algorithm>
#include <cmath>

#include <fmt/compile.h>
#include <fmt/format.h>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "formats/array_header.h"
#include "formats/csv.h"
#include "formats/text.h"
#include "protocol/file_names.h"
#include "train/predictor.h"

namespace lockstep {
namespace {

// Formats one CSV row per sample: its IDs, and then the predicted label and the class
// probabilities, or the regression outputs.
class CsvPredictions {
 public:
  CsvPredictions(const Predictor& predictor, std::span<const std::vector<std::string>> idColumns)
      : loss_(predictor.loss()), idColumns_(idColumns) {
    for (const auto& column : idColumns) header_ += escapeCsvField(column.front()) + ',';
    const size_t outputCount = countElements(predictor.outputShape());
    const bool isBinary = loss_ == LossKind::BinaryCrossEntropy && outputCount == 1;
    const auto getClassName = [&](size_t i) {
      return predictor.classes().empty() ? std::to_string(i) : predictor.classes()[i];
    };
    if (isBinary || loss_ == LossKind::CrossEntropy) {
      for (size_t i = 0; i < (isBinary ? 2 : outputCount); ++i)
        labels_.push_back(escapeCsvField(getClassName(i)));
      header_ += "label,";
    }
    for (size_t i = 0; i < outputCount; ++i) {
      if (loss_ == LossKind::MeanSquaredError) {
        header_ += outputCount == 1 ? "value" : fmt::format("value_{}", i);
      } else {
        header_ += escapeCsvField("p_" + getClassName(isBinary ? 1 : i));
      }
      header_ += i + 1 < outputCount ? ',' : '\n';
    }
  }

  const std::string& header() const { return header_; }

  std::string_view formatRows(TensorView batch) {
    text_.clear();
    for (size_t row = 0; row < batch.rows; ++row)
      appendRow({batch.getRow<float>(0) + row * batch.columns, batch.columns});
    return {text_.data(), text_.size()};
  }

 private:
  // A sample that was dropped for a missing value has NaN `values`. Its prediction fields stay
  // empty, so that output rows still match input rows.
  void appendRow(std::span<const float> values) {
    ++rowCount_;
    for (const auto& column : idColumns_) {
      text_.append(escapeCsvField(column[rowCount_]));
      text_.push_back(',');
    }
    if (!labels_.empty()) {
      const bool isPositive = values.front() > 0.5F;
      const auto predicted = loss_ == LossKind::CrossEntropy
                                 ? std::ranges::max_element(values) - values.begin()
                                 : static_cast<int>(isPositive);
      if (!std::isnan(values.front())) text_.append(labels_[predicted]);
      text_.push_back(',');
    }
    for (const float& value : values) {
      if (!std::isnan(value)) fmt::format_to(fmt::appender(text_), FMT_COMPILE("{}"), value);
      text_.push_back(&value == &values.back() ? '\n' : ',');
    }
  }

  LossKind loss_;
  std::span<const std::vector<std::string>> idColumns_;
  size_t rowCount_ = 0;
  std::vector<std::string> labels_;
  std::string header_;
  fmt::memory_buffer text_;
};

}  // namespace

int predict(const PredictArguments& arguments) {
  const Path model = std::filesystem::is_directory(arguments.model)
                         ? Path(arguments.model) / kModelFile
                         : Path(arguments.model);
  const Path output = arguments.output.empty() ? "/dev/stdout" : arguments.output;
  for (const Path& input : {model, Path(arguments.input)}) {
    if (std::error_code ignoredError; std::filesystem::equivalent(output, input, ignoredError)) {
      throw InputError("--output: would overwrite {}", input.string());
    }
  }
  const bool writesNpy = toLowerAscii(output.extension().string()) == ".npy";
  if (writesNpy && !arguments.idColumns.empty()) {
    throw InputError("--id: a .npy file cannot hold IDs; give --output a .csv file");
  }
  Predictor predictor(model);
  const CsvTable input = predictor.read(arguments.input, arguments.idColumns);
  const Samples& samples = input.samples;
  for (const std::string& warning : samples.warnings) logLine("lockstep: {}", warning);

  std::optional<OutputFile> file;
  if (!arguments.output.empty()) file.emplace(output);
  const auto write = [&](std::string_view text) {
    file ? file->write(text) : fmt::print("{}", text);
  };
  if (writesNpy) {
    Shape shape = predictor.outputShape();
    shape.insert(shape.begin(), samples.inputs->shape.front());
    write(makeNpyFloatHeader(shape));
    predictor.predict(samples, [&](TensorView batch) {
      file->write(std::as_bytes(std::span(batch.getRow<float>(0), batch.size())));
    });
  } else {
    CsvPredictions csv(predictor, input.textColumns);
    write(csv.header());
    predictor.predict(samples, [&](TensorView batch) { write(csv.formatRows(batch)); });
  }
  if (std::fflush(stdout) != 0) throwErrno("writing the predictions");
  return 0;
}

}  // namespace lockstep
