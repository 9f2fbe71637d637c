#include "train/sources.h"

#include "base/error.h"
#include "formats/safetensors.h"
#include "protocol/file_names.h"

namespace lockstep {
namespace {

Shape readSamplesShape(const std::string& field, const std::string& file) {
  const Shape arrayShape = withContext(field, [&] { return readArrayShape(file); });
  if (arrayShape.empty() || countElements(arrayShape) == 0) {
    throw InputError("{}: {} holds no samples; its shape is {}", field, file,
                     formatShape(arrayShape));
  }
  return arrayShape;
}

DataSource makeArraySource(const std::string& field, const SampleFiles& files) {
  const Shape inputs = readSamplesShape(field + ".inputs", files.inputs);
  const Shape labels = readSamplesShape(field + ".labels", files.labels);
  if (inputs.front() != labels.front()) {
    throw InputError("{}: sample count mismatch: {} has {} samples, and {} has {} labels", field,
                     files.inputs, inputs.front(), files.labels, labels.front());
  }
  return {field, files, inputs.front(), getSampleShape(inputs), getSampleShape(labels)};
}

DataSource makeCsvSource(const std::string& field, const SampleFiles& files, const Samples& csv) {
  const Shape& shape = csv.inputs->shape;
  return {field, files, shape.front(), getSampleShape(shape), {1}, csv};
}

DataSource makeSequenceSource(const std::string& field, const SampleFiles& files, size_t context) {
  const bool isText = !files.text.empty();
  const std::string& file = isText ? files.text : files.tokens;
  return withContext(field + (isText ? ".text" : ".tokens"), [&] {
    const Shape arrayShape = isText ? Shape{mapFile(file).bytes().size()} : readArrayShape(file);
    if (arrayShape.size() != 1) {
      throw InputError("{} has shape {}; expected a 1-D array of token IDs", file,
                       formatShape(arrayShape));
    }
    if (arrayShape.front() <= context) {
      throw InputError("{} has {} tokens, but context={} requires at least {}", file,
                       arrayShape.front(), context, context + 1);
    }
    return DataSource{field, files, (arrayShape.front() - 1) / context, {context}, {context}};
  });
}

DataSource makeFileSource(const std::string& field, const SampleFiles& files,
                          const ModelSpec& model) {
  return model.gpt2 ? makeSequenceSource(field, files, model.gpt2->context)
                    : makeArraySource(field, files);
}

// The labels are the input tokens shifted by one position, for next-token prediction.
Samples readSequences(const DataSource& source) {
  const auto& [text, tokens] = std::tie(source.files.text, source.files.tokens);
  const auto all = std::make_shared<Array>(text.empty() ? readArray(tokens) : Array());
  if (!text.empty()) {
    all->storage = mapFile(text);
    all->values = all->storage.as<uint8_t>();
  }
  const Shape shape{source.count, source.inputShape.front()};
  const auto makeSequences = [&](size_t first) {
    return std::make_shared<Array>(shape, all->values[{first, first + countElements(shape)}],
                                   Mapping(), all);
  };
  return {makeSequences(0), makeSequences(1), text + tokens, text + tokens};
}

// Returns the metadata of the model that training continues from: that of the checkpoints, or else
// that of `spec.model.weights` if Lockstep wrote that file.
std::optional<ModelMetadata> readResumedModel(const JobSpec& spec,
                                              const StoredPreprocessing& stored) {
  if (!stored.hasCheckpoint && !spec.model.weights.empty() && hasFittedPreprocessing(spec)) {
    return withContext("spec.model.weights", [&] -> std::optional<ModelMetadata> {
      const TensorMetadata metadata = SafetensorsFile(spec.model.weights).metadata();
      if (!metadata.contains(kModelMetadataKey)) return std::nullopt;
      return ModelMetadata::parse(metadata.at(kModelMetadataKey));
    });
  }
  if (stored.modelMetadata.empty()) return std::nullopt;
  return withContext(kPreprocessingFile,
                     [&] { return ModelMetadata::parse(stored.modelMetadata); });
}

DataSource makeTrainingSource(const JobSpec& spec, LossKind loss, bool hasCheckpoint,
                              bool isDoublePrecision, const std::optional<ModelMetadata>& resumed,
                              std::optional<CsvEncoding>& encoding) {
  const DataSpec& data = spec.data;
  if (data.train.csv.empty()) return makeFileSource("spec.data.train", data.train, spec.model);
  const std::string& missing = data.columns.missing;
  const MissingValuePolicy policyUnlessError =
      missing == "mean" ? MissingValuePolicy::Mean : MissingValuePolicy::Drop;
  const CsvOptions settings{
      .label = data.train.label,
      .ignored = data.columns.ignore,
      .categorical = data.columns.categorical,
      .missing = missing == "error" ? MissingValuePolicy::Error : policyUnlessError,
      .loss = loss,
      .validationFraction = data.validation.fraction,
      .usesOffsets = data.standardize && isDoublePrecision,
      // A row of column totals is an error, unless this job has already trained on the file.
      .rejectsTotalsRow = !hasCheckpoint || !spec.resumeFrom.empty(),
      // A checkpoint without a stored encoding was trained with ASCII case folding.
      .caseFolding = hasCheckpoint && !resumed ? CaseFolding::Ascii : CaseFolding::Unicode,
      .resumedEncoding = resumed && resumed->csvEncoding ? &*resumed->csvEncoding : nullptr,
      .keepsClasses = resumed && resumed->loss == spec.loss};
  Samples csv;
  std::tie(encoding, csv) =
      withContext("spec.data.train.csv", [&] { return fitEncoder(data.train.csv, settings); });
  return makeCsvSource("spec.data.train", data.train, csv);
}

}  // namespace

Shape getSampleShape(const Shape& arrayShape) {
  return arrayShape.size() > 1 ? Shape(arrayShape.begin() + 1, arrayShape.end()) : Shape{1};
}

Samples DataSource::read() const {
  if (csv) return *csv;
  if (isSequences()) return readSequences(*this);
  return {std::make_shared<Array>(readArray(files.inputs)),
          std::make_shared<Array>(readArray(files.labels)), files.inputs, files.labels};
}

size_t DataSources::bytes() const {
  const auto getCsvBytes = [](const DataSource& source) {
    return source.csv ? source.csv->inputs->values.bytes().size() : 0;
  };
  return getCsvBytes(train) + (validation ? getCsvBytes(*validation) : 0);
}

std::vector<std::string> DataSources::getWarnings() const {
  std::vector<std::string> warnings;
  if (train.csv) warnings = train.csv->warnings;
  if (validation && validation->csv) warnings.append_range(validation->csv->warnings);
  return warnings;
}

FeatureStats DataSources::getFeatureStats(const Samples& samples) const {
  if (resumedModel && resumedModel->csvEncoding.has_value() == encoding.has_value()) {
    const FeatureStats& stored = resumedModel->preprocessing.featureStats;
    if (stored.means.size() == countElements(train.inputShape)) return stored;
  }
  return computeFeatureStats(samples, split);
}

DataSources::DataSources(const JobSpec& spec, LossKind loss, const StoredPreprocessing& stored)
    : resumedModel(readResumedModel(spec, stored)),
      isDoublePrecision(
          !spec.data.standardize ||
          (resumedModel ? resumedModel->preprocessing.isDoublePrecision : !stored.hasCheckpoint)),
      train(makeTrainingSource(spec, loss, stored.hasCheckpoint, isDoublePrecision, resumedModel,
                               encoding)),
      split(train.count, spec.data.validation.fraction) {
  const DataSpec& data = spec.data;
  const SampleFiles& files = data.validation;
  if (split.trainCount() == 0) {
    throw InputError(
        "spec.data.validation.fraction: {} selects all {} samples, and leaves none for training",
        data.validation.fraction, train.count);
  }
  if (!(files.inputs + files.text + files.tokens).empty()) {
    validation = makeFileSource("spec.data.validation", files, spec.model);
  }
  if (files.csv.empty()) return;
  const Samples csv = withContext("spec.data.validation.csv", [&] {
    const std::string& label = files.label.empty() ? data.train.label : files.label;
    return readCsv(files.csv, *encoding, {label, train.csv->offsets}).samples;
  });
  validation = makeCsvSource("spec.data.validation", files, csv);
}

}  // namespace lockstep
