#include "data/csv_encoder.h"

#include <gmock/gmock.h>

#include "support/error_message.h"
#include "support/temporary_directory.h"

namespace lockstep {
namespace {

using Fields = std::vector<std::string>;
using testing::AllOf;
using testing::ElementsAre;
using testing::Not;

class CsvEncoder : public testing::Test {
 protected:
  // Writes a file with the feature column x, which holds `fields`, and the label column y.
  Path writeColumn(const Fields& fields, char delimiter) const {
    std::string text = fmt::format("x{}y\n", delimiter);
    for (const std::string& field : fields) text += fmt::format("\"{}\"{}a\n", field, delimiter);
    return directory_.write("column.csv", text);
  }

  std::vector<float> fitColumn(const Fields& fields, char delimiter = ',') {
    Samples samples;
    std::tie(encoding_, samples) = fitEncoder(writeColumn(fields, delimiter), options_);
    return getFeatures(samples);
  }

  std::vector<float> readColumn(const Fields& fields, char delimiter = ',') const {
    return getFeatures(readCsv(writeColumn(fields, delimiter), encoding_, {}).samples);
  }

  std::string getFitError(const std::string& text) const {
    return getErrorMessage([&] { fitEncoder(directory_.write("table.csv", text), options_); });
  }

  static std::vector<float> getFeatures(const Samples& samples) {
    const std::span<float> values = samples.inputs->storage.as<float>();
    return {values.begin(), values.end()};
  }

  TemporaryDirectory directory_;
  CsvOptions options_{.label = "y"};
  CsvEncoding encoding_;
};

TEST_F(CsvEncoder, ReadsThousandsSeparators) {
  EXPECT_THAT(fitColumn({"1,234", "34,795.5", "-850"}), ElementsAre(1234, 34795.5, -850));
  EXPECT_THAT(fitColumn({"1,234", "1,234,567", "12,34,567"}), ElementsAre(1234, 1234567, 1234567));
  EXPECT_THAT(fitColumn({"1.234", "2.000,5"}, ';'), ElementsAre(1234, 2000.5));
  EXPECT_THAT(fitColumn({"1.234", "2.000,5"}), ElementsAre(1234, 2000.5));
  EXPECT_THAT(fitColumn({"1\u00A0234,5", "2\u202F000", "3'000"}, ';'),
              ElementsAre(1234.5, 2000, 3000));
  EXPECT_THAT(fitColumn({"1.125", "2", "1e3", "+.5"}), ElementsAre(1.125, 2, 1000, 0.5));
  EXPECT_THAT(fitColumn({"1,125", "2,500"}, ';'), ElementsAre(1.125, 2.5));
  EXPECT_THAT(fitColumn({"1,5e3", "-,5"}, ';'), ElementsAre(1500, -0.5));
}

TEST_F(CsvEncoder, ReadsPercentagesAmountsAndBooleans) {
  EXPECT_THAT(fitColumn({"12%", "-0.5 %", "0"}), ElementsAre(0.12F, -0.005F, 0));
  EXPECT_THAT(fitColumn({"$1,200", "-$5", "$-6", "($7)", "$ (8)", "9"}),
              ElementsAre(1200, -5, -6, -7, -8, 9));
  EXPECT_THAT(fitColumn({"1.200,5\u00A0€", "\u22123 €"}, ';'), ElementsAre(1200.5, -3));
  EXPECT_THAT(fitColumn({"CHF 1’200.5"}), ElementsAre(1200.5));
  EXPECT_THAT(fitColumn({"TRUE", "false", "Yes", "no", "1"}), ElementsAre(1, 0, 1, 0, 1));
}

TEST_F(CsvEncoder, ReadsDatesAsDaysSince1970) {
  for (const char* date : {"2024-01-31", "2024/1/31", "31.01.2024", "31/01/2024", "1/31/2024",
                           "31 Jan 2024", "31-JAN-2024", "January 31, 2024"}) {
    EXPECT_THAT(fitColumn({date}), ElementsAre(19753)) << date;
  }
  for (const char* time :
       {"1970-01-02 18:00", "1970-01-02T18:00:00.000Z", "1970-01-02T20:00:00+02:00",
        "1970-01-02 12:30:00 -0530", "02.01.1970 6:00 PM", "Jan 2, 1970 6:00:00 PM"}) {
    EXPECT_THAT(fitColumn({time}), ElementsAre(1.75)) << time;
  }
  EXPECT_THAT(fitColumn({"02/01/1970", "13/01/1970"}), ElementsAre(1, 12));
  EXPECT_THAT(fitColumn({"02/01/1970", "01/13/1970"}), ElementsAre(31, 12));
}

TEST_F(CsvEncoder, RejectsAmbiguousAndInconsistentColumns) {
  const std::vector<std::pair<Fields, std::string>> cases{
      {{"850", "1,200"}, "may be a decimal or a thousands separator"},
      {{"€1.200"}, "may be a decimal or a thousands separator"},
      {{"1,200.5", "2,5"}, "use one decimal separator"},
      {{"01/02/2024", "03/04/2024"}, "may have the day or the month first"},
      {{"13/02/2024", "02/13/2024"}, "has the day first, but"},
      {{"01/02/24"}, "write them as YYYY-MM-DD"},
      {{"2024-02-30"}, "is not a number"},
      {{"12%", "12"}, "different units"},
      {{"$1", "€1"}, "different units"},
      {{"2024-01-31", "45322"}, "different units"},
      {{"no", "7"}, "different units"},
      {{"12 kg"}, "without a unit"},
      {{"10²"}, "is not a number"},
      {{"1,23,4"}, "is not a number"},
      {{"1.234.5"}, "is not a number"},
      {{"(1)"}, "is not a number"},
      {{"--1"}, "is not a number"}};
  for (const auto& [fields, expected] : cases) {
    EXPECT_THAT(getErrorMessage([&] { fitColumn(fields); }), HasSubstr(expected)) << fields.front();
  }
}

TEST_F(CsvEncoder, ReadsALaterFileInTheTrainingFormat) {
  fitColumn({"1,234.5"}, ';');
  EXPECT_THAT(readColumn({"1,234"}, ';'), ElementsAre(1234));
  EXPECT_THAT(readColumn({"1,234", "0,5"}, ';'), ElementsAre(1.234F, 0.5));
  EXPECT_THAT(getErrorMessage([&] { readColumn({"12%"}); }), HasSubstr("trained on plain numbers"));
  fitColumn({"01/13/1970"});
  EXPECT_THAT(readColumn({"02/01/1970"}), ElementsAre(31));
  EXPECT_THAT(getErrorMessage([&] { readColumn({"45322"}); }), HasSubstr("trained on dates"));
  fitColumn({"12%"});
  EXPECT_THAT(getErrorMessage([&] { readColumn({"12"}); }), HasSubstr("trained on percentages"));
}

TEST_F(CsvEncoder, AlignsDroppedRowsInTheSecondPass) {
  options_.missing = MissingValuePolicy::Drop;
  EXPECT_THAT(fitColumn({"NA", "1,234", "", "2,000.5"}), ElementsAre(1234, 2000.5));
  EXPECT_THAT(readColumn({"NA", "1,234"}), ElementsAre(testing::IsNan(), 1234));
}

TEST_F(CsvEncoder, ComparesCategoriesWithUnicodeCaseFolding) {
  options_.categorical = {"X"};
  EXPECT_THAT(fitColumn({"Évry", "e\u0301vry", "ＺＯＮＥ"}), ElementsAre(0, 1, 0, 1, 1, 0));
  EXPECT_THAT(readColumn({"ÉVRY\u00A0", "zone", "Evry"}), ElementsAre(0, 1, 1, 0, 0, 0));
}

TEST_F(CsvEncoder, AdvisesOnEachColumnAccordingToItsValues) {
  std::string text = "id,color,size,blank,y\n";
  for (int row = 0; row < 20; ++row) {
    text += fmt::format("n{},{},{},,a\n", row, row % 2 == 0 ? "red" : "blue",
                        row == 7 ? "#DIV/0!" : "1");
  }
  using testing::ContainsRegex;
  EXPECT_THAT(getFitError(text + "short,row\n"),
              AllOf(HasSubstr("5 errors"), HasSubstr("row 22 has 2 fields"),
                    ContainsRegex("'id'[^[]*so list the column in data.columns.ignore"),
                    ContainsRegex("'color'[^[]*data.columns.categorical"),
                    ContainsRegex("row 9, column 'size'[^[]*correct or clear"),
                    Not(ContainsRegex("'size'[^[]*categorical")), HasSubstr("'blank' is empty")));
}

TEST_F(CsvEncoder, RejectsATotalsRow) {
  options_ = {.label = "y", .ignored = {"id"}, .loss = LossKind::MeanSquaredError};
  const std::string rows = "id,x,y\na,1,10\nb,2,20\nc,4,40\n";
  EXPECT_THAT(getFitError(rows + "Total:,7,70\n\n"), HasSubstr("totals row"));
  EXPECT_NO_THROW(fitEncoder(directory_.write("sum.csv", rows + "d,7,70\n"), options_));
  EXPECT_NO_THROW(fitEncoder(directory_.write("name.csv", rows + "Total,5,50\n"), options_));
}

// The encoder frees the parsed values in 8 MiB chunks as it advances. This file has more than one
// chunk of them, so the test detects a chunk that is freed too early.
TEST_F(CsvEncoder, EncodesEveryRowOfALargeFile) {
  constexpr size_t kRowCount = 600'000;
  std::string text = "x,y\n";
  for (size_t row = 0; row < kRowCount; ++row) text += "7,1\n";
  options_.loss = LossKind::MeanSquaredError;
  const Samples samples = fitEncoder(directory_.write("large.csv", text), options_).second;
  EXPECT_EQ(std::ranges::count(getFeatures(samples), 7), kRowCount);
}

}  // namespace
}  // namespace lockstep
