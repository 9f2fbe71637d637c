#include "data/csv_encoder.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "data/csv_rows.h"
#include "data/sample_order.h"

namespace lockstep {
namespace {

std::shared_ptr<Array> allocateFloatArray(size_t rows, size_t width) {
  const size_t bytes = countElements({rows, width}) * sizeof(float);
  if (bytes > getUsableMemoryBytes()) {
    throw ResourceExhausted("{} rows of {} features need {}, more than this machine's memory", rows,
                            width, formatBytes(static_cast<double>(bytes)));
  }
  Mapping storage = Mapping::anonymous(bytes);
  return std::make_shared<Array>(Shape{rows, width}, storage.as<float>(), std::move(storage));
}

// Returns the values of `parser` that `indices` maps to no category, as " 'a' 'b'".
std::string listUnknownValues(const ColumnParser& parser, std::span<const size_t> indices) {
  constexpr size_t kMaxListedCount = 5;
  std::string list;
  size_t count = 0;
  for (const auto& [rawValue, index] : std::views::zip(parser.categories.rawValues(), indices)) {
    if (index == Categories::kUnknown && count++ < kMaxListedCount) {
      list += fmt::format(" '{:.60}'", rawValue);
    }
  }
  return count > kMaxListedCount ? fmt::format("{} and {} more", list, count - kMaxListedCount)
                                 : list;
}

// Frees the memory of `parsed` in chunks as `rowCount` advances, which limits the peak memory use.
void releaseRows(const ParsedRows& parsed, size_t rowCount, size_t& releasedBytes) {
  constexpr size_t kChunkBytes = size_t{8} << 20;
  if (rowCount * parsed.parsers.size() * sizeof(double) < releasedBytes + kChunkBytes) return;
  madvise(parsed.values.bytes().data() + releasedBytes, kChunkBytes, MADV_DONTNEED);
  releasedBytes += kChunkBytes;
}

// Sets the inputs of `samples`, and consumes the values of `parsed`. Categorical columns are
// one-hot encoded. A missing value yields NaN in all its features.
void encodeFeatures(ParsedRows parsed, const CsvEncoding& encoding, std::span<const double> offsets,
                    Samples& samples) {
  struct ColumnEncoder {
    size_t categoryCount;
    double offset;
    std::vector<size_t> indices;
  };
  std::vector<ColumnEncoder> encoders;
  size_t width = 0;
  samples.offsets.resize(offsets.size());
  for (const auto& [column, parser] : std::views::zip(encoding.columns, parsed.parsers)) {
    const bool hasOffset = !offsets.empty() && column.categories.empty();
    if (hasOffset) samples.offsets[width] = offsets[width];
    encoders.push_back({column.categories.size(), hasOffset ? offsets[width] : 0,
                        parser.categories.mapIndices(column.categories)});
    width += column.featureCount();
    if (const std::string list = listUnknownValues(parser, encoders.back().indices);
        !list.empty()) {
      samples.warnings.push_back(
          fmt::format("{}: column '{}' has categories that the model was not trained on, which are "
                      "encoded as all zeros:{}",
                      samples.inputsFile.string(), column.name, list));
    }
  }
  const std::shared_ptr<Array> features = allocateFloatArray(parsed.rowCount, width);
  float* to = features->storage.as<float>().data();
  size_t releasedBytes = 0;
  for (size_t row = 0; row < parsed.rowCount; ++row) {
    const double* from = parsed.row(row).data();
    for (const ColumnEncoder& encoder : encoders) {
      const double value = *from++;
      if (encoder.categoryCount == 0) {
        *to++ = static_cast<float>(value - encoder.offset);
        continue;
      }
      if (std::isnan(value)) {
        std::fill_n(to, encoder.categoryCount, NAN);
      } else if (const size_t index = encoder.indices[static_cast<size_t>(value)];
                 index != Categories::kUnknown) {
        to[index] = 1;
      }
      to += encoder.categoryCount;
    }
    releaseRows(parsed, row + 1, releasedBytes);
  }
  samples.inputs = features;
}

void checkLabelsAreKnown(const ColumnParser& parser, const std::vector<std::string>& classes,
                         CsvErrors& errors) {
  const std::string list = listUnknownValues(parser, parser.categories.mapIndices(classes));
  if (list.empty()) return;
  errors.add(
      fmt::format("column '{}' has labels that are not among the model's {} classes:{}; correct "
                  "them, or delete their rows",
                  parser.name, classes.size(), list));
}

std::shared_ptr<Array> encodeLabels(const ParsedRows& parsed,
                                    const std::vector<std::string>& classes) {
  const std::vector<size_t> indices = parsed.parsers.back().categories.mapIndices(classes);
  const std::shared_ptr<Array> labels = allocateFloatArray(parsed.rowCount, 1);
  for (size_t row = 0; row < parsed.rowCount; ++row) {
    const double value = parsed.row(row).back();
    labels->storage.as<float>()[row] =
        classes.empty() ? static_cast<float>(value)
                        : static_cast<float>(indices[static_cast<size_t>(value)]);
  }
  return labels;
}

void imputeMissingValues(const Samples& samples, std::span<const double> means) {
  std::vector<float> fills(means.size());
  for (size_t i = 0; i < means.size(); ++i)
    fills[i] = static_cast<float>(means[i] - samples.getOffset(i));
  const std::span<float> values = samples.inputs->storage.as<float>();
  for (size_t at = 0; at < values.size() && !fills.empty(); at += fills.size()) {
    for (auto&& [value, fill] : std::views::zip(values.subspan(at), fills)) {
      if (std::isnan(value)) value = fill;
    }
  }
}

// Returns the values for Samples::offsets: the first training value of each column. Any of n values
// is within sqrt(n) standard deviations of their mean, so value - offset stays precise in fp32.
std::vector<double> chooseOffsets(const ParsedRows& parsed, const CsvEncoding& encoding,
                                  const ValidationSplit& split) {
  std::vector<double> offsets;
  for (const auto& [columnIndex, column] : std::views::enumerate(encoding.columns)) {
    double value = NAN;
    for (size_t i = 0; i < split.trainCount() && std::isnan(value); ++i) {
      value = parsed.row(split.getTrainRow(i))[columnIndex];
    }
    offsets.insert(offsets.end(), column.featureCount(), std::isnan(value) ? 0 : value);
  }
  return offsets;
}

// Returns a parser for labels that must match `encoding`.
ColumnParser makeLabelParserFromEncoding(const std::string& name, size_t columnIndex,
                                         const CsvEncoding& encoding) {
  const auto isNumber = [](const std::string& label) { return parseNumber(label).has_value(); };
  return {.name = name,
          .columnIndex = columnIndex,
          .isCategorical = !encoding.classes.empty(),
          .trainingFileFormat = &encoding.labelFormat,
          .isLabel = true,
          .hasNumericCategories = std::ranges::all_of(encoding.classes, isNumber)};
}

// Whether a label is a number, a category or missing may depend on all the other labels. With
// `scansLabels`, a separate pass over the file determines the label column's type.
ColumnParser makeLabelParser(CsvReader& csv, size_t columnIndex, const CsvOptions& options,
                             bool scansLabels) {
  ColumnParser parser{.name = options.label,
                      .columnIndex = columnIndex,
                      .isCategorical = options.loss == LossKind::CrossEntropy,
                      .isLabel = true,
                      .hasNumericCategories = scansLabels};
  csv.rewind();
  FieldOccurrences malformedRows;
  while (parser.hasNumericCategories && readWellFormedRow(csv, malformedRows)) {
    const std::string_view rawValue = csv.fields()[columnIndex];
    const std::optional<double> value = parseNumber(rawValue);
    if (!value && isMissingValue(rawValue)) continue;
    parser.hasNumericCategories = value.has_value();
    parser.isCategorical = parser.isCategorical || !value || *value < 0 || *value > 1;
  }
  return parser;
}

// Returns the parsers of the feature columns that `options` selects, in file order.
std::vector<ColumnParser> makeFeatureParsers(const CsvReader& csv, const CsvHeader& header,
                                             const CsvOptions& options, CsvErrors& errors) {
  enum class Role : uint8_t { Number, Category, None };
  std::vector<Role> roles(csv.header().size());
  const auto setRole = [&](const std::string& name, Role role) {
    for (const size_t columnIndex : header.findColumns(name)) roles[columnIndex] = role;
  };
  for (const std::string& name : options.categorical) setRole(name, Role::Category);
  for (const std::string& name : options.ignored) setRole(name, Role::None);
  setRole(options.label, Role::None);
  std::vector<ColumnParser> parsers;
  for (const auto& [name, role] : std::views::zip(csv.header(), roles)) {
    if (role == Role::None) continue;
    if (name.empty()) {
      errors.add("a column has no name; list \"\" in data.columns.ignore");
    } else if (const std::optional<size_t> columnIndex = header.findColumn(name)) {
      parsers.push_back({name, *columnIndex, role == Role::Category});
    }
  }
  if (std::ranges::count(roles, Role::None) == std::ssize(roles)) {
    errors.add("the file has no feature column besides the label and the ignored columns");
  }
  return parsers;
}

// Returns the parsers of the columns of `encoding`, in its order.
std::vector<ColumnParser> makeParsersFromEncoding(const CsvHeader& header,
                                                  const CsvEncoding& encoding) {
  std::vector<ColumnParser> parsers;
  for (const CsvColumn& column : encoding.columns) {
    if (const std::optional<size_t> columnIndex = header.findColumn(column.name)) {
      parsers.push_back({column.name, *columnIndex, !column.categories.empty(), &column.format});
    }
  }
  return parsers;
}

// Adds an error for each column whose role in the manifest differs from that in the checkpoint.
void checkSameRoles(std::span<const ColumnParser> requested, std::span<const ColumnParser> resumed,
                    CsvErrors& errors) {
  std::map<size_t, std::array<const ColumnParser*, 2>> parsersByColumn;
  for (const ColumnParser& parser : requested) parsersByColumn[parser.columnIndex][0] = &parser;
  for (const ColumnParser& parser : resumed) parsersByColumn[parser.columnIndex][1] = &parser;
  const auto describeRole = [](const ColumnParser* parser) -> std::string_view {
    if (parser == nullptr) return "not a feature";
    return parser->isCategorical ? "categorical" : "numeric";
  };
  for (const auto& [now, before] : parsersByColumn | std::views::values) {
    if (describeRole(now) == describeRole(before)) continue;
    errors.add(fmt::format(
        "column '{}' is {} in this job, but {} in the job that it resumes; change data.columns to "
        "match",
        (now == nullptr ? before : now)->name, describeRole(now), describeRole(before)));
  }
}

ParsedRows parseTrainingRows(CsvReader& csv, const CsvOptions& options, bool scansLabels) {
  CsvErrors errors;
  const CsvHeader header(csv.header(), errors);
  std::vector<ColumnParser> parsers = makeFeatureParsers(csv, header, options, errors);
  const CsvEncoding* resumed = options.resumedEncoding;
  if (resumed != nullptr) {
    const auto requested = std::exchange(parsers, makeParsersFromEncoding(header, *resumed));
    checkSameRoles(requested, parsers, errors);
  }
  const std::optional<size_t> labelIndex = header.findColumn(options.label);
  if (!labelIndex) errors.throwIfAny();
  const bool hasKnownClasses = resumed != nullptr && options.keepsClasses;
  parsers.push_back(hasKnownClasses
                        ? makeLabelParserFromEncoding(options.label, *labelIndex, *resumed)
                        : makeLabelParser(csv, *labelIndex, options, scansLabels));
  ParsedRows parsed = parseRows(csv, std::move(parsers), options.missing, errors);
  const ColumnParser& labels = parsed.parsers.back();
  if (hasKnownClasses) {
    checkLabelsAreKnown(labels, resumed->classes, errors);
  } else if (!scansLabels && std::ranges::any_of(labels.categories.rawValues(), isMissingValue)) {
    // A label such as "NA" is a missing value if all other labels are numbers, which needs a scan.
    parsed = {};
    return parseTrainingRows(csv, options, /*scansLabels=*/true);
  }
  if (options.rejectsTotalsRow) checkForTotalsRow(csv, parsed, errors);
  errors.throwIfAny();
  return parsed;
}

CsvEncoding makeEncoding(const ParsedRows& parsed, const CsvOptions& options) {
  const CsvEncoding* resumed = options.resumedEncoding;
  CsvEncoding encoding = resumed == nullptr ? CsvEncoding() : *resumed;
  encoding.missing = options.missing;
  if (options.missing != MissingValuePolicy::Mean) encoding.means.clear();
  const ColumnParser& labels = parsed.parsers.back();
  if (resumed == nullptr || !options.keepsClasses) {
    encoding.classes = labels.categories.getSortedValues(options.caseFolding);
    encoding.labelFormat = labels.numbers.format();
  }
  if (resumed != nullptr) return encoding;
  for (const ColumnParser& parser : std::span(parsed.parsers).first(parsed.parsers.size() - 1)) {
    encoding.columns.push_back({parser.name, parser.categories.getSortedValues(options.caseFolding),
                                parser.numbers.format()});
  }
  return encoding;
}

// Returns the name of a column, and then one field per row, including the empty rows.
std::vector<std::string> readTextColumn(CsvReader& csv, size_t columnIndex) {
  csv.rewind();
  const size_t headerRow = csv.row();
  std::vector<std::string> fields{csv.header()[columnIndex]};
  while (csv.readRow()) {
    fields.resize(csv.row() - headerRow);
    checkIsUtf8(fields.emplace_back(csv.fields()[columnIndex]));
  }
  return fields;
}

}  // namespace

size_t CsvEncoding::countFeatures() const {
  return std::ranges::fold_left(columns | std::views::transform(&CsvColumn::featureCount),
                                size_t{0}, std::plus());
}

std::pair<CsvEncoding, Samples> fitEncoder(const Path& file, const CsvOptions& options) {
  Mapping text = mapFile(file);
  return withContext(file.string(), [&] {
    CsvReader csv(std::move(text), options.label, 2);
    ParsedRows parsed = parseTrainingRows(
        csv, options, /*scansLabels=*/options.loss == LossKind::BinaryCrossEntropy);
    CsvEncoding encoding = makeEncoding(parsed, options);
    const ValidationSplit split(parsed.rowCount, options.validationFraction);
    Samples samples{nullptr, encodeLabels(parsed, encoding.classes), file, file,
                    parsed.droppedRowCount};
    const std::vector<double> offsets =
        options.usesOffsets ? chooseOffsets(parsed, encoding, split) : std::vector<double>();
    encodeFeatures(std::move(parsed), encoding, offsets, samples);
    if (options.missing == MissingValuePolicy::Mean && encoding.means.empty()) {
      encoding.means = computeFeatureStats(samples, split).means;
    }
    imputeMissingValues(samples, encoding.means);
    return std::pair(encoding, samples);
  });
}

CsvTable readCsv(const Path& file, const CsvEncoding& encoding, const CsvReadOptions& options) {
  Mapping text = mapFile(file);
  return withContext(file.string(), [&] {
    const bool hasLabel = !options.label.empty();
    const size_t columnCount = encoding.columns.size() + (hasLabel ? 1 : 0);
    CsvReader csv(std::move(text), encoding.columns.front().name, std::min<size_t>(columnCount, 2));
    CsvErrors errors;
    const CsvHeader header(csv.header(), errors);
    std::vector<ColumnParser> parsers = makeParsersFromEncoding(header, encoding);
    if (const auto labelIndex = hasLabel ? header.findColumn(options.label) : std::nullopt) {
      parsers.push_back(makeLabelParserFromEncoding(options.label, *labelIndex, encoding));
    }
    std::vector<size_t> textIndices;
    for (const std::string& name : options.textColumns) {
      textIndices.push_back(header.findColumn(name).value_or(0));
    }
    if (parsers.empty()) errors.throwIfAny();
    ParsedRows parsed = parseRows(csv, std::move(parsers), encoding.missing, errors);
    if (parsed.parsers.back().isLabel) {
      checkLabelsAreKnown(parsed.parsers.back(), encoding.classes, errors);
    }
    errors.throwIfAny();

    CsvTable table{
        {nullptr, hasLabel ? encodeLabels(parsed, encoding.classes) : nullptr, file, file}};
    encodeFeatures(std::move(parsed), encoding, options.offsets, table.samples);
    imputeMissingValues(table.samples, encoding.means);
    for (const size_t columnIndex : textIndices) {
      table.textColumns.push_back(readTextColumn(csv, columnIndex));
    }
    return table;
  });
}

}  // namespace lockstep
