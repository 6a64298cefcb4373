// Finds the places of a model that can take an adapter, and what the original network called them.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_SITES_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_SITES_H_

#include <string>
#include <vector>

#include "parameters/provenance.h"
#include "parameters/weight_products.h"

namespace onnxgrad {

// A weight as one kind of layer reads it, or one part of a packed weight.
struct AdapterSite {
  WeightProduct layer;  // Its first use.
  std::string module;   // Empty if the file does not tell. Sites may share one.
  int64_t first_output = 0;
  int64_t end_output = 0;
  bool is_module_assumed = false;  // As in SourceModule.
  bool is_parameter = false;
  bool is_head = false;
  bool has_parts = false;  // If so, they follow it in the list.
  bool fan_in_fan_out = false;
  std::vector<std::string> step_names;  // Of what is made of the weight on the way to its layers.

  Value weight() const { return layer.operand.weight; }
  bool is_linear() const { return layer.kind == LayerKind::kLinear; }
  bool is_part() const { return end_output - first_output < layer.output_size; }

  // Whether "all-linear" takes it.
  bool is_inner_linear() const { return is_linear() && is_parameter && !is_head && !has_parts; }
};

// In the order of the initializers, which those of Constant nodes follow.
std::vector<AdapterSite> FindAdapterSites(const ImportedModel& model, const ExportRecord& record);

// "linear", "convolution" or "embedding".
const char* NameOf(LayerKind kind);

// A name under which --lora finds the site.
std::string NameOf(const AdapterSite& site, const ExportRecord& record);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_SITES_H_
