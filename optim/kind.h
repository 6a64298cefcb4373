// The interface of the optimizers. Each built-in one is one file in optim/kinds/.

#ifndef ONNXGRAD_OPTIM_KIND_H_
#define ONNXGRAD_OPTIM_KIND_H_

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "onnxgrad/blocks.h"
#include "onnxgrad/manifest.h"

namespace onnxgrad {

// An optimizer with all its numbers filled in.
struct Optimizer {
  UpdateRule rule;
  Settings settings;  // For the manifest.
  // Whether the rule treats each element alike, so that it may be given the tensors in any shape.
  bool is_elementwise = false;
  std::optional<double> clip_grad_norm;

  // The node with which ONNX Runtime's training API does the same; empty if it has none. It gets
  // the values of OrtOptimizerInputs(ort_moments), and returns whether the step was taken. It
  // takes none if `signal` is given and false.
  std::function<Value(const Values& inputs, Value signal)> ort_node;
  size_t ort_moments = 0;

  bool skips_nonfinite = false;
  bool adapts_loss_scale = false;  // Only if it skips too.
  // Parameter groups, by the parameters' names.
  std::set<std::string> undecayed;
  UpdateRule undecayed_rule;
  std::map<std::string, double> rate_scales;
};

// Places among OrtOptimizerInputs.
enum OrtInput : uint8_t {
  kOrtRate,
  kOrtStep,
  kOrtParameters,
  kOrtGradients,
  kOrtFirstMoments,
  kOrtSecondMoments
};

struct OptimizerKind {
  OptimizerType type;
  const char* name;                   // As --optimizer spells it.
  std::vector<std::string> keywords;  // Of the options that it takes; see ForEachOption.
  absl::StatusOr<Optimizer> (*make)(const Options& options);
};

// The build lists the files of optim/kinds/ here.
std::vector<OptimizerKind> AllOptimizerKinds();

// The options that make the optimizer which has these settings, apart from its groups.
absl::StatusOr<Options> OptionsFor(const Settings& settings);

// The optimizer that the options ask for: the user's rule, a built-in one, or none.
absl::StatusOr<std::optional<Optimizer>> MakeOptimizer(const Options& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_KIND_H_
