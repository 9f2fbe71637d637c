#include "formats/csv.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "base/error.h"
#include "strategies/roc_auc.h"
#include "support/temporary_directory.h"

namespace lockstep {
namespace {

using Rows = std::vector<std::vector<std::string>>;

Rows parseCsvRows(const std::string& text) {
  const TemporaryDirectory directory;
  CsvReader csv(mapFile(directory.write("table.csv", text)), "key", 2);
  Rows rows;
  while (csv.readRow()) rows.emplace_back(csv.fields().begin(), csv.fields().end());
  return rows;
}

rc::Gen<std::string> generateText(const std::string& alphabet) {
  return rc::gen::container<std::string>(rc::gen::elementOf(alphabet));
}

RC_GTEST_PROP(Csv, ReadsBackTheTextThatWasWritten, ()) {
  const std::string delimiter = *rc::gen::element(",", ";", "\t");
  const std::string ending = *rc::gen::element("\n", "\r\n", "\r");
  std::string text = "other" + delimiter + "KEY" + ending;
  Rows rows(*rc::gen::inRange(0, 6));
  for (auto& row : rows) {
    row = {"a" + *generateText("x \",;\t\r\n") + "z", *generateText("y\",;")};
    text +=
        fmt::format("{}{}{}{}", escapeCsvField(row[0]), delimiter, escapeCsvField(row[1]), ending);
  }
  RC_ASSERT(parseCsvRows(text) == rows);
}

RC_GTEST_PROP(Csv, ReturnsCompleteRowsOrThrowsForAnyInput, ()) {
  try {
    for (const auto& row : parseCsvRows("key,b\n" + *generateText("x1 \",\r\n")))
      RC_ASSERT(row.size() == 2U);
  } catch (const InputError& error) {
    RC_ASSERT(std::string_view(error.what()).starts_with("row "));
  }
}

TEST(Csv, EscapesSpreadsheetFormulas) {
  EXPECT_EQ(escapeCsvField("=SUM(1,2)"), "\"'=SUM(1,2)\"");
  EXPECT_EQ(escapeCsvField("-2+3"), "'-2+3");
  EXPECT_EQ(escapeCsvField("@x"), "'@x");
  EXPECT_EQ(escapeCsvField("-1"), "-1");
}

TEST(AreaUnderCurve, CountsTiesAsHalfAndRequiresBothClasses) {
  using Floats = std::vector<float>;
  EXPECT_EQ(computeRocAuc(Floats{1, 2, 2, 3}, Floats{0, 0, 1, 1}), 3.5 / 4);
  EXPECT_EQ(computeRocAuc(Floats{1, 2}, Floats{1, 1}), std::nullopt);
}

}  // namespace
}  // namespace lockstep
