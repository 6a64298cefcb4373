#include <set>

#include "autograd/rules.h"
#include "blocks/expansions/expansions.h"
#include "blocks/kernels.h"
#include "ir/schema.h"
#include "onnx/defs/schema.h"
#include "onnxgrad/gradients.h"
#include "shape/ml_domain.h"

namespace onnxgrad {
namespace {

OperatorCoverage CoverageOf(const std::string& domain, const std::string& op_type,
                            const Rules& rules, Schemas& schemas) {
  // These are read as Resize and ScatterElements.
  const bool is_lifted = op_type == "Upsample" || op_type == "Scatter";
  OperatorCoverage entry{.domain = domain, .op_type = op_type};
  if (const Rule* rule = rules.Find(domain, op_type)) {
    entry.coverage = rule->apply ? Coverage::kRule : Coverage::kNoDerivative;
  } else if (is_lifted || AllExpansions().contains({domain, op_type})) {
    entry.coverage = Coverage::kExpansion;
  } else if (schemas.Find(domain, op_type)->has_function_body()) {
    entry.coverage = Coverage::kFunctionBody;
  } else if (op_type == "BitCast") {
    entry.reason = "what the bits mean in their new type is known only to the model's author";
  } else if (domain == kMlDomain) {
    entry.reason = "a map carries no gradient";
  }
  return entry;
}

std::string Label(const OperatorCoverage& entry) {
  switch (entry.coverage) {
    case Coverage::kRule:
      return "rule";
    case Coverage::kExpansion:
      return "expansion";
    case Coverage::kFunctionBody:
      return "function body";
    case Coverage::kNoDerivative:
      return "no derivative";
    case Coverage::kRefused:
      break;
  }
  return Text("refused: ", entry.reason.empty() ? "no rule" : entry.reason);
}

}  // namespace

std::vector<OperatorCoverage> ListOperators() {
  const Rules rules;
  Schemas schemas;
  std::vector<OperatorCoverage> operators;
  for (const std::string& op_type : StandardOperators()) {
    operators.push_back(CoverageOf("", op_type, rules, schemas));
  }
  std::set<std::string> ml_operators;
  for (const onnx::OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
    if (schema.domain() == kMlDomain) ml_operators.insert(schema.Name());
  }
  for (const std::string& op_type : ml_operators) {
    operators.push_back(CoverageOf(kMlDomain, op_type, rules, schemas));
  }
  for (const auto& [key, expansion] : AllExpansions()) {
    const auto& [domain, op_type] = key;
    if (domain == kInternalDomain || IsKernel(domain, op_type) ||
        schemas.Find(domain, op_type) != nullptr)
      continue;
    operators.push_back({domain, op_type, Coverage::kExpansion});
  }
  return operators;
}

std::string FormatOperators(const std::vector<OperatorCoverage>& operators) {
  std::string table = "| Operator | Gradient |\n|---|---|\n";
  for (const OperatorCoverage& entry : operators) {
    table += Text("| ", entry.domain, entry.domain.empty() ? "" : ".", entry.op_type, " | ",
                  Label(entry), " |\n");
  }
  return table;
}

}  // namespace onnxgrad
