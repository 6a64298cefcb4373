#include <map>

#include "onnx/defs/schema.h"
#include "onnxgrad/gradients.h"
#include "tests/cpp/testing.h"

namespace onnxgrad {
namespace {

TEST(Coverage, EveryOperatorOfOnnxIsAccountedFor) {
  const std::map<std::string, std::string> exceptions = {
      {"BitCast", "a reinterpretation of bits has no derivative that holds for every use"}};
  std::map<std::string, OperatorCoverage> listed;
  for (const OperatorCoverage& entry : ListOperators()) {
    if (entry.domain.empty()) listed[entry.op_type] = entry;
  }
  const std::vector<onnx::OpSchema> schemas = onnx::OpSchemaRegistry::get_all_schemas();
  ASSERT_FALSE(schemas.empty());
  for (const onnx::OpSchema& schema : schemas) {
    if (!schema.domain().empty()) continue;
    SCOPED_TRACE(schema.Name());
    ASSERT_TRUE(listed.contains(schema.Name()));
    const OperatorCoverage& entry = listed[schema.Name()];
    EXPECT_EQ(entry.coverage == Coverage::kRefused, exceptions.contains(schema.Name()));
    EXPECT_EQ(entry.coverage == Coverage::kRefused, !entry.reason.empty());
  }
}

TEST(Coverage, ThePageEndsWithTheTableOfListOps) {
  const std::string page = ReadFile(SourcePath("docs/operators.md"));
  EXPECT_EQ(page.substr(page.find("| Operator |")), FormatOperators(ListOperators()))
      << "The page says how to regenerate it.";
}

}  // namespace
}  // namespace onnxgrad
